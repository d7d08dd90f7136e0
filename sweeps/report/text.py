"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """One line, in which control characters are spelled out and so cannot act on a terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)

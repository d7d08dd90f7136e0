"""Text for people: users' own made safe to show, and times."""

from sweeps.store.live import Outlook

WITHOUT_DIRECTION = {"better": "higher", "worse": "lower", "no worse": "no lower"}
"""The words for verdicts on a metric whose good direction is not known."""
_IN_WORDS = "\u00a0\u2009\u202f\u3000\u200c\u200d"
"""Spaces and joiners that ordinary text has."""


def printable(text: str) -> str:
    """One line, in which control characters are spelled out and so cannot act on a terminal."""
    return "".join(c if c.isprintable() or c in _IN_WORDS else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def time_left(outlook: Outlook) -> str:
    """The time that a run still needs, in words. Empty if it is not known, or next to none."""
    if not outlook.left_s or outlook.left_s < 1:
        return ""
    return f"{'at least' if outlook.untimed else 'about'} {duration(round(outlook.left_s))} left"

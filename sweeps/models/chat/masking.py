"""From the characters that a file masks to the tokens that have no loss."""

from collections.abc import Callable, Sequence

Run = tuple[int, int]
"""A start and an end."""


def masked_tokens(
    tokens: list[int],
    text: str,
    run: Sequence[int],
    encode: Callable[[str], list[int]],
    decode: Callable[[Sequence[int]], str],
) -> Run:
    """Those of a text's tokens that hold any of a run of its characters.

    The text is tokenised as a whole, as the model would write it. A token that only begins with a masked space is
    trained, since it is the first word of what follows.
    """
    start, end = run
    first = shared_length(tokens, encode(text[:start]))
    through = encode(text[:end])
    if tokens[: len(through)] != through:
        through = encode(text[:end].rstrip(" "))
    last = shared_length(tokens, through)
    characters = len(decode(through))
    while last < len(tokens) and len(decode(tokens[:last])) < characters:
        last += 1
    return first, last


def spans_without(span: Run, masked: Sequence[Run]) -> list[Run]:
    """What is left of a span between some runs."""
    spans = []
    start, end = span
    for first, last in [*sorted(masked), (end, end)]:
        if start < first:
            spans.append((start, first))
        start = max(start, last)
    return spans


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))

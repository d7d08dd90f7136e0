"""Text for people: users' own made safe to show, and times."""

from sweeps.store.live import Outlook

WITHOUT_DIRECTION = {"better": "higher", "worse": "lower", "no worse": "no lower"}
"""The words for verdicts on a metric whose good direction is not known."""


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

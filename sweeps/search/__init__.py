"""Choosing a candidate in rounds on the dev items, and confirming it on fresh seeds and the held-out items."""

from sweeps.search.selection import select

__all__ = ["select"]

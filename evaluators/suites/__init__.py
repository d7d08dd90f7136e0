"""Suites: sets of items, and how replies to them are scored."""

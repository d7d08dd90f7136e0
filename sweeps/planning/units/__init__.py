"""The graph of units that a sweep needs, with their keys and random streams. It knows nothing of a folder."""

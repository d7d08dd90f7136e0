"""The components that evaluate checkpoints: inference engines, judges, suites and measures."""

from sweeps.primitives import public_names

public_names.make_importable()

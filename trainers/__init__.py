"""The built-in trainers (LoRA, full fine-tuning, sparse autoencoders) and their data sources."""

from sweeps.primitives import public_names

public_names.make_importable()

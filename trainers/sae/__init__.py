"""Sparse autoencoders, trained in stacks."""

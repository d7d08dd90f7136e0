"""Measures of sparse autoencoders."""

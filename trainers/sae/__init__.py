"""Sparse autoencoders, trained in stacks."""

from trainers.sae.architectures import BatchTopKSae, JumpReluSae, MatryoshkaSae, ReluSae, TopKSae

__all__ = ["BatchTopKSae", "JumpReluSae", "MatryoshkaSae", "ReluSae", "TopKSae"]

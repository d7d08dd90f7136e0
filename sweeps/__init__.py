"""Steady Sweeps: from a Hydra config to an ablation table whose error bars can be trusted."""

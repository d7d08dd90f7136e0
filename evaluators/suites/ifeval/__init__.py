"""IFEval (Zhou et al. 2023, arXiv:2311.07911): instructions that a program can check."""

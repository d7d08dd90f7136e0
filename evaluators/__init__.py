"""What measures checkpoints: engines, judges, suites and measures."""

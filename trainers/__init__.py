"""What makes checkpoints: data sources and trainers."""

"""The loop that trains LoRA adapters and full fine-tunes."""

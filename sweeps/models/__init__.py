"""Language models and LoRA adapters: their files, architectures and forward passes."""

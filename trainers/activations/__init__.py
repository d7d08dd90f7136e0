"""Sources of activations: files, a toy model, or a layer of a language model."""

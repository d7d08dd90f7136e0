"""Layers that compute what transformers' and peft's do, in fewer passes over memory and with fewer values kept."""

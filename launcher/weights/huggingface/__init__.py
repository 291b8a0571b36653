"""Hugging Face safetensors, in and out, one tensor at a time."""

from launcher.weights.huggingface.reading import open_weights

__all__ = ["open_weights"]

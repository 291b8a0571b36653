"""Hugging Face safetensors, in and out, one tensor at a time."""

"""A run on disk: its folder, and its checkpoints' tensors."""

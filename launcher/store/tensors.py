"""A released path."""

from launcher.checkpoint.tensors import CheckpointReader

__all__ = ["CheckpointReader"]

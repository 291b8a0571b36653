"""A released path."""

from launcher.files.manifest import Manifest, checkpoint_folders, find_checkpoint

__all__ = ["Manifest", "checkpoint_folders", "find_checkpoint"]

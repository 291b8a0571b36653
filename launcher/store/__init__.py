"""Released paths. Their code is in `launcher.files` and `launcher.checkpoint`."""

"""Which files an entry of `dataset.path` means, and which part of the run each belongs to."""

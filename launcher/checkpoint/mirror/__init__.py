"""A run's copy in another store: its index, copying to it, and restoring from it. No torch."""

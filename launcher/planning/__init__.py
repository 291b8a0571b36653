"""What a run would do and need, worked out from its config alone. No torch."""

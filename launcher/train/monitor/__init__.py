"""Rank 0's record of a run: metrics.jsonl, the terminal, TensorBoard and W&B."""

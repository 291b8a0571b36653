"""Whole matrices for an algorithm that needs them, however the ranks have split them."""

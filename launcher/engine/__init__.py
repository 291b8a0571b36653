"""Megatron on one rank: its patches, its process groups, its buffers and the parameter table."""

"""Kernels for the CPU."""

CANDIDATES = ()

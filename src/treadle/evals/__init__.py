"""Held-out loss and benchmarks."""

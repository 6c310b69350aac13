"""Low-precision and low-rank transforms of a model."""

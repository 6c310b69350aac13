"""Faster CPU kernels for training. They compute what the plain ones do, up to rounding."""

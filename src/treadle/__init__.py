"""treadle trains language models. `__all__` is the whole public API."""

__version__ = "0.1.0"

"""The folder for what can be made again: tokenized text, downloaded rows and timings."""

from pathlib import Path

from treadle.cache import cache_root


def cache_folder(cache_dir: str | None) -> Path:
    return cache_root(cache_dir) / "tokens"

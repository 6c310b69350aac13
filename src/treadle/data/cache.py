"""The folder for what can be made again: tokenized text, downloaded rows and timings."""

import os
from pathlib import Path


def cache_folder(cache_dir: str | None) -> Path:
    root = cache_dir or os.environ.get("TREADLE_CACHE") or "~/.cache/treadle"
    return Path(root).expanduser() / "tokens"

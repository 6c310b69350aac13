"""Where treadle keeps what it can make again."""

import os
from pathlib import Path


def cache_root(cache_dir: str | None = None) -> Path:
    return Path(cache_dir or os.environ.get("TREADLE_CACHE") or "~/.cache/treadle").expanduser()

"""Where treadle keeps what it can make again."""

import os
import tempfile
from pathlib import Path

from treadle.errors import InputError


def cache_root(cache_dir: str | None = None) -> Path:
    if chosen := cache_dir or os.environ.get("TREADLE_CACHE"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's raises without a home.)
    usual = Path(os.path.expanduser("~/.cache/treadle"))  # noqa: PTH111
    if usual.is_absolute():
        nearest = next(path for path in (usual, *usual.parents) if os.access(path, os.F_OK))
        if nearest == usual or (nearest.is_dir() and os.access(nearest, os.W_OK)):
            return usual
    return _temporary_root()


def _temporary_root() -> Path:
    """For a user without a home to write in, as in a container that runs under a bare uid."""
    root = Path(tempfile.gettempdir(), f"treadle-cache-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise InputError(
            f"There is no home folder for the cache, and {root} is another user's. "
            "Set TREADLE_CACHE to a folder of your own."
        )
    return root


def token_cache(cache_dir: str | None) -> Path:
    """For tokenized text and downloaded rows."""
    return cache_root(cache_dir) / "tokens"

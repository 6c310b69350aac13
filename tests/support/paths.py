import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def reference(relative):
    """A file of the reference material, which lies beside the checkout and is not part of it."""
    path = (ROOT / os.environ.get("TREADLE_REFERENCE", "../shared") / relative).resolve()
    if not path.exists():
        if "TREADLE_REFERENCE" in os.environ:
            pytest.fail(f"reference material is missing: {relative}")
        pytest.skip(f"needs the reference material's {relative} (set TREADLE_REFERENCE)")
    return path

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def reference(relative):
    """A file of the reference material, which lies beside the checkout and is not part of it."""
    path = Path(os.environ.get("TREADLE_REFERENCE", ROOT.parent / "shared")) / relative
    if not path.exists():
        if os.environ.get("CI"):
            pytest.fail(f"reference material is missing: {relative}")
        pytest.skip(f"needs the reference material's {relative} (set TREADLE_REFERENCE)")
    return path

import os

import pytest


def lacking(reason):
    """Skip for want of something that can be installed. CI must have it, and fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)

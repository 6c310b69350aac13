"""These tests exist only in a process that run.py has started."""

import os

import pytest

CARD = int(os.environ.get("STAND_IN_CAPABILITY", "0"))
collect_ignore_glob = [] if CARD else ["*"]


def pytest_collection_modifyitems(items):
    """What does not depend on the card is rehearsed on one."""

    def is_for_this_card(item):
        cards = item.get_closest_marker("cards")
        return cards is None or CARD in cards.args

    items[:] = filter(is_for_this_card, items)


@pytest.fixture(autouse=True)
def _fresh_counts():
    import gc

    import sitecustomize
    import torch

    gc.collect()
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    sitecustomize.cudnn_shapes.clear()

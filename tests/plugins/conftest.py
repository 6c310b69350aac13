import pytest

from treadle.plugins.registry import own_plugins


@pytest.fixture(autouse=True)
def _no_plugin_outlives_a_test():
    with own_plugins():
        yield

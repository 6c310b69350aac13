import importlib.util
import sys
import types
from contextlib import contextmanager
from pathlib import Path

from support.needs import lacking


@contextmanager
def indexed_dataset():
    """megatron-core's reader and writer, without the rest of its package, which wants a GPU."""
    found = importlib.util.find_spec("megatron")
    if found is None:
        lacking("needs `pip install --no-deps megatron-core`")
    package = types.ModuleType("megatron.core")
    package.__path__ = [str(Path(next(iter(found.submodule_search_locations))) / "core")]
    sys.modules["megatron.core"] = package
    try:
        importlib.import_module("megatron.core.parallel_state")  # First, for a cycle of imports.
        yield importlib.import_module("megatron.core.datasets.indexed_dataset")
    finally:
        for name in [name for name in sys.modules if name.startswith("megatron")]:
            del sys.modules[name]

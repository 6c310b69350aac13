"""treadle trains language models. `__all__` is the whole public API.

Names are imported on first use, so that `import treadle` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.version import __version__ as __version__

if TYPE_CHECKING:
    from treadle.errors import CheckpointError, InputError, RecipeError, TreadleError
    from treadle.evals.evaluate import evaluate
    from treadle.formats.export import export
    from treadle.inference.loading import load
    from treadle.recipe.schema import Recipe
    from treadle.training.hooks.base import Hook
    from treadle.training.run import train

__all__ = [
    "CheckpointError",
    "Hook",
    "InputError",
    "Recipe",
    "RecipeError",
    "TreadleError",
    "evaluate",
    "export",
    "load",
    "train",
]

_HOMES = {
    "Hook": "training.hooks.base",
    "Recipe": "recipe.schema",
    "evaluate": "evals.evaluate",
    "export": "formats.export",
    "load": "inference.loading",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    return getattr(importlib.import_module(f"treadle.{_HOMES.get(name, 'errors')}"), name)

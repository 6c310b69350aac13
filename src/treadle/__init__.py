"""treadle trains language models. `__all__` is the whole public API.

Names are imported on first use, so that `import treadle` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.version import __version__ as __version__

if TYPE_CHECKING:
    from treadle.architecture.parameters import ParameterSpec
    from treadle.data.plugin_sources import Source
    from treadle.errors import CheckpointError, InputError, RecipeError, TreadleError
    from treadle.evals.evaluate import evaluate
    from treadle.evals.rewards import Reward
    from treadle.formats.export import export
    from treadle.inference.loading import load
    from treadle.model.decoder import Block
    from treadle.optim.plugin_rule import Optimizer
    from treadle.plugins.registry import load_plugin, offer
    from treadle.recipe.schema import Recipe
    from treadle.sections.choices import Options
    from treadle.training.hooks.base import Hook
    from treadle.training.objectives.base import Objective
    from treadle.training.run import train

__all__ = [
    "Block",
    "CheckpointError",
    "Hook",
    "InputError",
    "Objective",
    "Optimizer",
    "Options",
    "ParameterSpec",
    "Recipe",
    "RecipeError",
    "Reward",
    "Source",
    "TreadleError",
    "evaluate",
    "export",
    "load",
    "load_plugin",
    "offer",
    "train",
]

_HOMES = {
    "Block": "model.decoder",
    "Hook": "training.hooks.base",
    "Objective": "training.objectives.base",
    "Optimizer": "optim.plugin_rule",
    "Options": "sections.choices",
    "ParameterSpec": "architecture.parameters",
    "Recipe": "recipe.schema",
    "Reward": "evals.rewards",
    "Source": "data.plugin_sources",
    "evaluate": "evals.evaluate",
    "export": "formats.export",
    "load": "inference.loading",
    "load_plugin": "plugins.registry",
    "offer": "plugins.registry",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    return getattr(importlib.import_module(f"treadle.{_HOMES.get(name, 'errors')}"), name)

"""A plug-in's block, and its part of the table."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treadle.architecture.parameters import ParameterSpec
from treadle.console import warn
from treadle.errors import InputError
from treadle.plugins.choosing import chosen_class
from treadle.plugins.registry import require_offer
from treadle.sections.choices import Choice, PluginName

if TYPE_CHECKING:
    from treadle.architecture.shape import Shape


class PluginBlock(Choice):
    """A [plug-in's](plugins.md) block in place of the usual one. It brings keys of its own."""

    name: PluginName
    """As the plug-in offers it."""

    def offered(self) -> type[Any]:
        return chosen_class("block", self)

    def version(self) -> str:
        """That of the loaded plug-in."""
        return require_offer("block", self.name).plugin.version

    def require_plugin(self, trained_with: str | None) -> None:
        plugin = require_offer("block", self.name, trained_with).plugin
        if trained_with and not plugin.has_version(trained_with):
            warn(
                f"The model was trained with another version of {plugin.name}, {trained_with}. "
                "If its block has changed, the results are wrong."
            )

    def table(self, shape: "Shape", layer: int, usual: list[ParameterSpec]) -> list[ParameterSpec]:
        specs = [replace(spec, layer=layer) for spec in self.offered().table(shape, layer, usual)]
        names = [spec.name for spec in specs]
        for name, spec in zip(names, specs, strict=True):
            if spec in usual and names.count(name) == 1:
                continue
            if problem := "is listed twice" if names.count(name) > 1 else _problem(spec):
                raise InputError(f"The parameter {name} of the block '{self.name}' {problem}.")
        return specs


def _problem(spec: ParameterSpec) -> str | None:
    if {"matrices": 2, "norms": 1, "biases": 1}.get(spec.kind) != len(spec.size):
        return "must be a matrix of the kind `matrices`, or a vector of `norms` or `biases`"
    starts = ("ones", "zeros", "normal") if spec.kind == "matrices" else ("ones", "zeros")
    return None if spec.start in starts else f"must have a start of {' or '.join(starts)}"

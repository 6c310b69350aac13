"""Giving a plug-in's block the parameters that its table lists."""

import torch
from torch import nn

from treadle.architecture.block import BlockSpec
from treadle.architecture.parameters import ParameterSpec
from treadle.errors import InputError
from treadle.model.layers import Linear, RMSNorm


def fit_to_table(block: nn.Module, spec: BlockSpec) -> nn.Module:
    """Drop the usual layers that the table lacks, and make those that it adds or resizes."""
    wanted = {_name(entry): entry for entry in spec.table()}
    for entry in spec.usual_table():
        if _name(entry) not in wanted and _name(entry) in _sizes(block):
            _put(block, entry.module if entry.attribute == "weight" else _name(entry), None)
    for name, entry in sorted(wanted.items(), key=lambda item: item[1].attribute != "weight"):
        if _sizes(block).get(name) == entry.size:
            continue
        if entry.attribute != "weight":
            _put(block, name, nn.Parameter(torch.empty(entry.size)))
        elif entry.kind == "matrices":
            _put(block, entry.module, Linear(entry.size[1], entry.size[0]))
        else:
            _put(block, entry.module, RMSNorm(entry.size[0], spec.shape.norm_eps))
    if strays := (_sizes(block).keys() - wanted.keys()) | dict(block.named_buffers()).keys():
        raise InputError(
            f"{type(block).__name__} holds {min(strays)}, which nothing would set or save. List a "
            "parameter in its `table`, and compute a constant in `forward`."
        )
    return block


def _name(entry: ParameterSpec) -> str:
    return f"{entry.module}.{entry.attribute}"


def _sizes(block: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in block.named_parameters()}


def _put(owner: nn.Module, path: str, value: nn.Module | nn.Parameter | None) -> None:
    *parents, last = path.split(".")
    for parent in parents:
        if getattr(owner, parent, None) is None:
            setattr(owner, parent, nn.Module())
        owner = getattr(owner, parent)
    setattr(owner, last, value)

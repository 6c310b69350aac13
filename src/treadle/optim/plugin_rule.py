"""A plug-in's optimizer. It is spared clipping, bad steps, checkpoints and the layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.architecture.parameters import ParameterSpec
from treadle.errors import InputError
from treadle.parallel.slices import ParameterSlice

_UPDATES = "updates"


@dataclass
class Update:
    """This rank's slice of one parameter, in one step. The slice may be empty."""

    weight: Tensor
    grad: Tensor
    """Clipped."""
    state: dict[str, Tensor]
    """A tensor like `weight` for each of the optimizer's `state_names`. It starts as zeros."""
    lr: float
    weight_decay: float
    """0 for a parameter that does not decay."""
    step: Tensor
    """How many updates the parameter has had, with this one."""
    spec: ParameterSpec
    _part: ParameterSlice
    _group: dist.ProcessGroup | None

    def whole(self, tensor: Tensor) -> Tensor:
        """All ranks' slices of a tensor like `weight`, put together. All ranks must call it."""
        whole = tensor.new_zeros(self.spec.size)
        if self._part.is_first_copy:
            whole[self._part.region] = tensor
        if self._group is not None:
            dist.all_reduce(whole, group=self._group)
        return whole

    def own(self, whole: Tensor) -> Tensor:
        """This rank's slice of a whole tensor."""
        return whole[self._part.region]


class Optimizer:
    """The base of a plug-in's optimizer. What it must remember belongs in `Update.state`."""

    plugin_kind: ClassVar[str] = "optimizer"
    options: Any
    state_names: ClassVar[Sequence[str]] = ()

    def update(self, parameter: Update) -> None:
        """Change `parameter.weight` and `parameter.state`."""
        raise NotImplementedError


class PluginRule:
    def __init__(
        self,
        optimizer: Optimizer,
        parts: Sequence[ParameterSlice],
        decayed: set[str],
        group: dist.ProcessGroup | None,
    ) -> None:
        self._optimizer, self._parts, self._decayed, self._group = optimizer, parts, decayed, group
        # Under a prefix, so that no name is taken for one of a checkpoint's own roles.
        self._roles = {name: f"state.{name}" for name in optimizer.state_names}
        for part in parts:
            part.state |= {role: torch.zeros_like(part.weight) for role in self._roles.values()}
            part.state[_UPDATES] = part.weight.new_zeros(())

    def update(
        self, lr: float | Tensor, weight_decay: float, divisor: Tensor, is_bad: Tensor
    ) -> None:
        """The plug-in works on copies, which a bad step drops without the host's help."""
        for part in self._parts:
            update = Update(
                weight=part.master.clone(),
                grad=part.grad.div_(divisor).nan_to_num_(0, 0, 0),
                state={name: part.state[role].clone() for name, role in self._roles.items()},
                lr=float(lr),
                weight_decay=weight_decay if part.name in self._decayed else 0.0,
                step=part.state[_UPDATES] + 1,
                spec=part.spec,
                _part=part,
                _group=self._group,
            )
            self._optimizer.update(update)
            if unknown := update.state.keys() - self._roles.keys():
                raise InputError(f"The optimizer's state_names lack '{min(unknown)}'.")
            pairs = [(part.master, update.weight), (part.state[_UPDATES], update.step)]
            pairs += [(part.state[role], update.state[name]) for name, role in self._roles.items()]
            for kept, new in pairs:
                if new.shape != kept.shape:
                    raise InputError(
                        f"The optimizer changed the shape of {part.name} or of its state, from "
                        f"{list(kept.shape)} to {list(new.shape)}."
                    )
                torch.where(is_bad, kept, new, out=kept)

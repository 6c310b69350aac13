"""The ranks as a mesh with named axes, and a model's split along them."""

from functools import cached_property

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from treadle.model.decoder import Decoder
from treadle.parallel.context import split_context
from treadle.parallel.experts import split_experts
from treadle.parallel.layout import Axes, DeviceLayout
from treadle.parallel.tensor import split_tensors
from treadle.parallel.world import World, ensure_process_group


class Mesh:
    """Each view has all ranks, in the same order. All of them must ask for one together."""

    def __init__(self, layout: DeviceLayout, world: World) -> None:
        ensure_process_group(world.device)
        self.layout, self._device_type = layout, world.device.type

    @cached_property
    def of_weights(self) -> DeviceMesh:
        return self._view(self.layout.weight_axes)

    @cached_property
    def of_rows(self) -> DeviceMesh:
        return self._view(self.layout.row_axes)

    @cached_property
    def of_experts(self) -> DeviceMesh:
        return self._view(self.layout.expert_axes)

    def split(self, model: Decoder) -> None:
        """Leave a model on the meta device only this rank's part of the work."""
        with torch.device("meta"):
            if self.layout.tensor > 1:
                split_tensors(model, self.of_weights.get_group("tensor"))
            if self.layout.context > 1:
                split_context(model, self.of_rows.get_group("context"))
            if self.layout.expert > 1:
                split_experts(model, self.of_experts.get_group("expert"))

    def _view(self, axes: Axes) -> DeviceMesh:
        return init_device_mesh(self._device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))

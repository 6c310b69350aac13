"""Float8 products in the blocks' linear layers, through torchao."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from treadle.console import note, without_logged_warnings
from treadle.errors import RecipeError
from treadle.model.decoder import Decoder
from treadle.model.layers import Linear
from treadle.model.operations import Operations
from treadle.model.steps import StepAction, StepSettings
from treadle.recipe.features import Float8
from treadle.transforms.groups import matching_layers

_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_SECOND_USES = {
    "input": "input_for_grad_weight",
    "weight": "weight_for_grad_input",
    "grad_output": "grad_output_for_grad_weight",
}
_TILE = 16  # Float8 kernels want every side to be a multiple of this.


class Float8Products(StepAction):
    """Switches the layers' product at each step, so that a run can end in higher precision."""

    def __init__(self, model: Decoder, settings: Float8, device: torch.device) -> None:
        native = has_float8(device)
        if not native:
            note("This device has no float8 hardware, so float8 is emulated, which is slower.")
        self._float8 = Float8Operations(settings, emulate=not native)
        specs = matching_layers(model.shape, settings.filter, "float8.filter")
        layers = (model.get_submodule(spec.path) for spec in specs)
        self._plain = {layer: layer.ops for layer in layers if isinstance(layer, Linear)}

    def before_forward(self, controls: StepSettings) -> None:
        for layer, plain in self._plain.items():
            layer.ops = self._float8 if controls.float8 else plain

    def after_update(self, controls: StepSettings) -> None:
        """Validation is of the model as it is exported, and free of its batches' scales."""
        for layer, plain in self._plain.items():
            layer.ops = plain


def has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def check_float8(settings: Float8, device: torch.device, dtype: torch.dtype) -> None:
    """Emulation takes any pair of types and scales. What the hardware takes is found by trying."""
    if not has_float8(device):
        return
    x, weight = (torch.ones(64, 64, device=device, dtype=dtype, requires_grad=True) for _ in "xw")
    try:
        product = Float8Operations(settings, emulate=False).linear(x, weight)
        torch.autograd.grad(product, (x, weight), torch.ones_like(product))
    except (RuntimeError, ValueError) as error:
        raise RecipeError(
            f"This GPU cannot multiply with the recipe's float8 settings: {error}"
        ) from error


class Float8Operations(Operations):
    def __init__(self, settings: Float8, *, emulate: bool) -> None:
        self._config = torchao_config(settings, emulate=emulate)
        from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

        self._matmul = matmul_with_hp_or_float8_args
        layer = Float8Linear(_TILE, _TILE, config=self._config, device="meta")
        self._matmuls = layer.linear_mm_config

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y = self._matmul.apply(_padded(rows), _padded(weight).T, self._matmuls, self._config)
        result: Tensor = y[: len(rows), : len(weight)].reshape(*x.shape[:-1], -1)
        return result


def _padded(matrix: Tensor) -> Tensor:
    """Zeros change neither a product nor a scale."""
    rows, columns = (-side % _TILE for side in matrix.shape)
    return torch.nn.functional.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def torchao_config(settings: Float8, *, emulate: bool) -> Any:
    with without_logged_warnings():
        from torchao.float8 import Float8LinearConfig, ScalingGranularity, ScalingType

    config = Float8LinearConfig.from_recipe_name(settings.recipe)
    changes: dict[str, Any] = {"emulate": emulate}
    if settings.power_of_two_scales is not None:
        changes["round_scales_to_power_of_2"] = settings.power_of_two_scales
    for first_use, second_use in _SECOND_USES.items():
        operand = getattr(settings, first_use)
        if operand:
            for field in (f"cast_config_{first_use}", f"cast_config_{second_use}"):
                cast = getattr(config, field)
                if operand.dtype:
                    cast = dataclasses.replace(cast, target_dtype=_TYPES[operand.dtype])
                if operand.granularity and cast.scaling_type is not ScalingType.DISABLED:
                    granularity = ScalingGranularity(operand.granularity)
                    cast = dataclasses.replace(cast, scaling_granularity=granularity)
                changes[field] = cast
    return dataclasses.replace(config, **changes)

"""LoRA: frozen weights plus a trained product of two thin matrices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import RecipeError
from treadle.model.decoder import Decoder
from treadle.model.experts import GroupedLinear
from treadle.model.layers import Embedding, Layer, Linear
from treadle.model.weights import Weights
from treadle.parallel.slices import ParameterSlice
from treadle.recipe.features import ROW_SCALE, Lora
from treadle.transforms import nf4
from treadle.transforms.frozen import held_type, nf4_size
from treadle.transforms.groups import matching_layers


class _Adapter:
    is_on = True


class _FrozenLinear(Linear):
    """Its weight may be held in fewer bits than it is multiplied in."""

    def __init__(self, base: Linear, inputs: int, level_pairs: Tensor | None) -> None:
        super().__init__(0, 0)
        self.weight, self.bias = base.weight, base.bias
        self.inputs, self.level_pairs = inputs, level_pairs

    def multiply(self, x: Tensor) -> Tensor:
        if self.weight.itemsize >= x.itemsize:
            return super().multiply(x)
        y: Tensor = _Widening.apply(x, self.weight, self)  # type: ignore[no-untyped-call]
        return y

    def widened(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if self.level_pairs is not None:
            weight = nf4.unpack(weight, self.level_pairs, self.inputs)
        return weight.to(dtype)


class _Widening(torch.autograd.Function):
    """Widens the weight anew in the backward pass, where autograd would keep the wide copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: _FrozenLinear) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.layer = layer
        return layer.ops.linear(x, layer.widened(weight, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (weight,), layer = ctx.saved_tensors, ctx.layer
        return layer.ops.linear(grad, layer.widened(weight, grad.dtype).T), None, None


class _LoraLinear(_FrozenLinear, _Adapter):
    def __init__(self, base: _FrozenLinear, settings: Lora) -> None:
        super().__init__(base, base.inputs, base.level_pairs)
        self.lora_a = nn.Parameter(torch.empty(settings.rank, base.inputs))
        self.lora_b = nn.Parameter(torch.empty(len(base.weight), settings.rank))
        self.scale = settings.scale

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_on:
            return super().forward(x)
        thin = F.linear(x, self.lora_a.to(x.dtype)) * self.scale
        return super().forward(x) + F.linear(thin, self.lora_b.to(x.dtype))


class _FrozenExperts(GroupedLinear):
    def __init__(self, base: GroupedLinear, inputs: int, level_pairs: Tensor | None) -> None:
        super().__init__(0, 0, 0)
        self.weight, self.bias = base.weight, base.bias
        self.inputs, self.level_pairs = inputs, level_pairs

    def multiply(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self.level_pairs is None:
            return super().multiply(rows, counts)
        y: Tensor = _UnpackingExperts.apply(rows, self.weight, counts, self)  # type: ignore[no-untyped-call]
        return y


class _UnpackingExperts(torch.autograd.Function):
    """As `_Widening`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, counts: Tensor, layer: Any) -> Any:
        ctx.save_for_backward(packed, counts)
        ctx.layer = layer
        weight = nf4.unpack(packed, layer.level_pairs, layer.inputs)
        return layer.ops.grouped_linear(rows, weight, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (packed, counts), layer = ctx.saved_tensors, ctx.layer
        weight = nf4.unpack(packed, layer.level_pairs, layer.inputs)
        return layer.ops.grouped_linear(grad, weight.mT, counts), None, None, None


class _LoraExperts(_FrozenExperts, _Adapter):
    """Each expert has factors of its own."""

    def __init__(self, base: _FrozenExperts, settings: Lora) -> None:
        super().__init__(base, base.inputs, base.level_pairs)
        experts, outputs, _ = base.weight.shape
        self.lora_a = nn.Parameter(torch.empty(experts, settings.rank, base.inputs))
        self.lora_b = nn.Parameter(torch.empty(experts, outputs, settings.rank))
        self.scale = settings.scale

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        if not self.is_on:
            return super().forward(rows, counts)
        thin = self.ops.grouped_linear(rows, self.lora_a, counts) * self.scale
        return super().forward(rows, counts) + self.ops.grouped_linear(thin, self.lora_b, counts)


class _LoraTable(Embedding, _Adapter):
    """A frozen embedding or head, with a trained addition to a few of its rows."""

    def __init__(self, base: Layer, ids: list[int], dtype: torch.dtype) -> None:
        super().__init__(0)
        self.weight = base.weight
        self.lora_rows = nn.Parameter(torch.empty(len(ids), base.weight.shape[1]))
        self._ids = torch.tensor(ids, device="cpu")
        self._dtype = torch.promote_types(base.weight.dtype, dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.is_on:
            return super().forward(tokens)
        self._ids = ids = self._ids.to(tokens.device)
        slots = torch.bucketize(tokens.contiguous(), ids).clamp(max=len(ids) - 1)
        added = F.embedding(slots, self.lora_rows) * (ids[slots] == tokens)[..., None]
        return super().forward(tokens) + ROW_SCALE * added

    def table(self) -> Tensor:
        if not self.is_on:
            return self.weight
        self._ids = ids = self._ids.to(self.weight.device)
        rows = self.weight[ids].to(self.lora_rows.dtype).add(self.lora_rows, alpha=ROW_SCALE)
        return self.weight.to(self._dtype, copy=True).index_copy_(0, ids, rows.to(self._dtype))


@contextmanager
def without_adapters(model: Decoder) -> Iterator[None]:
    """Within this, the model is its frozen base."""
    adapters = [module for module in model.modules() if isinstance(module, _Adapter)]
    for adapter in adapters:
        adapter.is_on = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.is_on = True


def add_lora(model: Decoder, settings: Lora, device: torch.device | str = "cpu") -> None:
    """Freeze a model on the meta device, and give its matching layers their factors."""
    _freeze(model, settings.base_in("bf16" if model.dtype == torch.bfloat16 else "fp32"), device)
    for spec in matching_layers(model.shape, settings.filter, "lora.filter"):
        base = model.get_submodule(spec.path)
        if isinstance(base, _FrozenExperts):
            model.set_submodule(spec.path, _LoraExperts(base, settings))
        else:
            assert isinstance(base, _FrozenLinear)
            model.set_submodule(spec.path, _LoraLinear(base, settings))
        model.table |= {factor.name: factor for factor in spec.lora_factors(settings.rank)}
    if ids := settings.row_ids:
        model.model.embed_tokens = _LoraTable(model.model.embed_tokens, ids, model.dtype)
        model.lm_head = model.lm_head and _LoraTable(model.lm_head, ids, model.dtype)
        model.loss.trained_rows = torch.tensor(ids, device=device)
        tables = [spec for spec in model.table.values() if spec.kind in ("embedding", "head")]
        model.table |= {rows.name: rows for rows in (spec.lora_rows(len(ids)) for spec in tables)}


def _freeze(model: Decoder, base: str, device: torch.device | str) -> None:
    pairs = None
    if base == "nf4":
        with torch.device("cpu"):
            pairs = nf4.level_pairs().to(device, model.dtype)
    for spec in model.table.values():
        module, held = model.get_submodule(spec.path), held_type(spec, base)
        values = torch.empty(spec.size, dtype=torch.bfloat16 if held == "bf16" else torch.float32)
        if held == "nf4":
            values = torch.empty(nf4_size(spec.size), dtype=torch.uint8)
        setattr(module, spec.attribute, nn.Parameter(values, requires_grad=False))
    for spec in model.shape.matrices():
        if type(module := model.get_submodule(spec.path)) is Linear:
            model.set_submodule(spec.path, _FrozenLinear(module, spec.size[1], pairs))
        elif type(module) is GroupedLinear:
            model.set_submodule(spec.path, _FrozenExperts(module, spec.size[-1], pairs))
        elif base == "nf4":
            raise RecipeError(f"lora.base: nf4 cannot hold {spec.name}. Choose bf16.")


def set_frozen(part: ParameterSlice, weights: Weights) -> None:
    """Quantizing happens here, on the device, a tensor at a time."""
    if part.weight.is_floating_point():
        part.weight.copy_(weights.read(part.name, part.region))
    elif part.weight.numel():
        values = weights.read(part.name, part.region[:-1])
        part.weight.copy_(nf4.pack(values.to(part.weight.device)))

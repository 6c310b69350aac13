"""LoRA: frozen weights plus a trained product of two thin matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.model.decoder import Decoder
from treadle.model.layers import Embedding, Layer, Linear
from treadle.recipe.features import ROW_SCALE, Lora
from treadle.transforms.groups import matching_layers


class _Adapter:
    is_on = True


class _LoraLinear(Linear, _Adapter):
    def __init__(self, base: Linear, settings: Lora) -> None:
        outputs, inputs = base.weight.shape
        super().__init__(inputs, outputs)
        self.weight, self.bias = base.weight, base.bias
        self.lora_a = nn.Parameter(torch.empty(settings.rank, inputs))
        self.lora_b = nn.Parameter(torch.empty(outputs, settings.rank))
        self.scale = settings.scale

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_on:
            return super().forward(x)
        thin = F.linear(x, self.lora_a.to(x.dtype)) * self.scale
        return super().forward(x) + F.linear(thin, self.lora_b.to(x.dtype))


class _LoraTable(Embedding, _Adapter):
    """A frozen embedding or head, with a trained addition to a few of its rows."""

    def __init__(self, base: Layer, ids: list[int]) -> None:
        super().__init__(0)
        self.weight = base.weight
        self.lora_rows = nn.Parameter(torch.empty(len(ids), base.weight.shape[1]))
        self._ids = torch.tensor(ids, device="cpu")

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
        self._ids = self._ids.to(self.weight.device)
        return self.weight.index_add(0, self._ids, self.lora_rows, alpha=ROW_SCALE)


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


def add_lora(model: Decoder, settings: Lora) -> None:
    """Freeze a model on the meta device, and give its matching layers their factors."""
    model.requires_grad_(False)
    for spec in matching_layers(model.shape, settings.filter, "lora.filter"):
        base = model.get_submodule(spec.path)
        assert isinstance(base, Linear)
        model.set_submodule(spec.path, _LoraLinear(base, settings))
        model.table |= {factor.name: factor for factor in spec.lora_factors(settings.rank)}
    if ids := settings.row_ids:
        model.model.embed_tokens = _LoraTable(model.model.embed_tokens, ids)
        model.lm_head = model.lm_head and _LoraTable(model.lm_head, ids)
        tables = [spec for spec in model.table.values() if spec.kind in ("embedding", "head")]
        model.table |= {rows.name: rows for rows in (spec.lora_rows(len(ids)) for spec in tables)}

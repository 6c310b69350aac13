"""LoRA: frozen weights plus a trained product of two thin matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.model.decoder import Decoder
from treadle.model.layers import Linear
from treadle.quantize.groups import matching_layers
from treadle.recipe.features import Lora


class _LoraLinear(Linear):
    def __init__(self, base: Linear, settings: Lora) -> None:
        outputs, inputs = base.weight.shape
        super().__init__(inputs, outputs)
        self.weight, self.bias = base.weight, base.bias
        self.lora_a = nn.Parameter(torch.empty(settings.rank, inputs))
        self.lora_b = nn.Parameter(torch.empty(outputs, settings.rank))
        self.scale = settings.scale

    def forward(self, x: Tensor) -> Tensor:
        thin = F.linear(x, self.lora_a.to(x.dtype)) * self.scale
        return super().forward(x) + F.linear(thin, self.lora_b.to(x.dtype))


def add_lora(model: Decoder, settings: Lora) -> None:
    """Freeze a model on the meta device, and give its matching layers their factors."""
    model.requires_grad_(False)
    for name in matching_layers(model.shape, settings.filter, "lora.filter"):
        base = model.get_submodule(name)
        assert isinstance(base, Linear)
        model.set_submodule(name, _LoraLinear(base, settings))

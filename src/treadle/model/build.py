"""Making a model for inference."""

import torch

from treadle.architecture.shape import Shape
from treadle.model.decoder import Decoder
from treadle.model.weights import Weights

ROUNDED_KINDS = ("matrices", "embedding", "head")


def build_model(
    shape: Shape,
    weights: Weights,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Decoder:
    """A frozen model whose matrices are stored, and multiplied, in `dtype`."""
    with torch.device("meta"):
        model = Decoder(shape, dtype)
    tensors = {
        name: weights.read(name).to(
            device, dtype if spec.kind in ROUNDED_KINDS else torch.float32, copy=True
        )
        for name, spec in shape.table().items()
    }
    model.load_state_dict(tensors, assign=True)
    return model.requires_grad_(False).eval()

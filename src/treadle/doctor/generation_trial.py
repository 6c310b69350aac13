"""Generating with a tiny model in refilled slots, and judging each token by the plain model."""

import random

import torch

from treadle.devices.choice import pick_dtype
from treadle.doctor.fast_paths import HEAD_DIM
from treadle.inference.generation import Generator, Request
from treadle.model.decoder import Decoder
from treadle.recipe.model import Model

_VOCABULARY = 512
_MODEL = {"width": 128, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": HEAD_DIM, "ffn": 256}
GREEDY_LIMITS = {"fp32": 1e-3, "bf16": 0.15}


@torch.no_grad()
def greedy_error(device_name: str, precision: str) -> float:
    """The most nats by which a greedy token trails the likeliest one of plain fp32 on the CPU."""
    device, draws = torch.device(device_name), torch.Generator().manual_seed(0)
    shape = Model.model_validate(_MODEL | {"vocab_size": _VOCABULARY, "tie_embeddings": False})
    plain, model = Decoder(shape.shape()), Decoder(shape.shape(), pick_dtype(device, precision))
    for weight in plain.parameters():  # Large enough that each token depends on its context.
        mean = float(weight.dim() == 1)
        weight.normal_(mean, weight.shape[-1] ** -0.5, generator=draws)
    model.load_state_dict(plain.state_dict())
    requests, errors = _requests(), []
    for done in Generator(model.to(device), slots=4).complete(requests):
        prompt = requests[done.number].prompt
        tokens = torch.tensor([*prompt, *done.tokens])
        logits = plain.logits(plain.hidden(tokens[None])[0, len(prompt) - 1 : -1])
        errors.append(logits.amax(1) - logits.gather(1, tokens[len(prompt) :, None])[:, 0])
    return torch.cat(errors).max().item()


def _requests() -> list[Request]:
    """Some begin alike, and each comes twice."""
    draws = random.Random(0)
    opening = draws.choices(range(_VOCABULARY), k=70)
    prompts = [
        opening[: draws.randrange(70)] + draws.choices(range(_VOCABULARY), k=draws.randint(1, 90))
        for _ in range(6)
    ]
    return [Request(prompt, draws.randint(4, 24)) for prompt in prompts for _ in range(2)]

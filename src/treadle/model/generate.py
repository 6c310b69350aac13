"""Choosing the next token."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. The limits apply in this order, as in transformers."""

    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_k: int | None = None
    """Keep only this many of the likeliest tokens."""
    top_p: float = 1.0
    """Keep the fewest likeliest tokens whose probabilities add up to this."""
    seed: int | None = None
    """None gives other draws each time."""
    repetition_penalty: float = 1.0
    """Above 1, tokens of the prompt and the text so far become less likely. It applies first."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be 1 or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 < (penalty := self.repetition_penalty) < math.inf:
            raise InputError(f"The repetition penalty must be above 0, not {penalty}.")

    def penalised(self, logits: Tensor, texts: Iterable[Sequence[int]]) -> Tensor:
        """By the rule of Keskar et al. (2019), for each row's own text."""
        if (penalty := self.repetition_penalty) == 1:
            return logits
        seen = torch.zeros_like(logits, dtype=torch.bool)
        for row, text in zip(seen, texts, strict=True):
            row[list(set(text))] = True
        return logits.where(~seen, torch.where(logits < 0, logits * penalty, logits / penalty))

    def probabilities(self, logits: Tensor) -> Tensor:
        """What each row of [sequences, vocabulary] logits is drawn from."""
        scaled = (logits - logits.amax(-1, keepdim=True)).div_(max(self.temperature, 1e-30))
        if self.top_k is None and self.top_p == 1:
            return scaled.softmax(-1)
        likeliest, tokens = scaled.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        kept = likeliest.softmax(-1)
        if self.top_p < 1:
            kept *= kept.cumsum(-1) - kept < self.top_p
        return torch.zeros_like(logits).scatter_(-1, tokens, kept / kept.sum(-1, keepdim=True))

    def choose(self, logits: Tensor, sources: Sequence[np.random.Generator]) -> Tensor:
        """The Gumbel-max trick: among blocks of tokens, and then within the block that won.

        Rounding changes its choice only in a near tie, where it would shift every boundary of a
        cumulative sum. In two rounds it needs few random numbers.
        """
        if self.temperature == 0:
            return logits.argmax(-1)
        side = math.isqrt(logits.shape[1] - 1) + 1
        shares = F.pad(self.probabilities(logits), (0, side**2 - logits.shape[1]))
        shares = shares.view(-1, side, side)
        draws = np.stack([each.standard_exponential((2, side), np.float32) for each in sources])
        first, second = torch.from_numpy(draws).to(logits.device).clamp(min=1e-30).unbind(1)
        blocks = (shares.sum(-1) / first).argmax(-1)
        within = shares[torch.arange(len(shares), device=logits.device), blocks]
        return blocks * side + (within / second).argmax(-1)


GREEDY = Sampling()

"""Continuing sequences of tokens, in batches and with a key-value cache."""

import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.errors import InputError, TreadleError
from treadle.model.attention import Cache
from treadle.model.decoder import Decoder

IsDone = Callable[[list[int]], bool]
"""Looks at one sequence's new tokens, and says whether they are enough."""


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
        scaled = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p == 1:
            return scaled.softmax(-1)
        likeliest, tokens = scaled.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        kept = likeliest.softmax(-1)
        if self.top_p < 1:
            kept *= kept.cumsum(-1) - kept < self.top_p
        return torch.zeros_like(logits).scatter_(-1, tokens, kept / kept.sum(-1, keepdim=True))

    def choose(self, logits: Tensor, sources: Sequence[random.Random]) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1)
        cumulative = self.probabilities(logits).cumsum(-1)
        draws = cumulative.new_tensor([[1 - source.random()] for source in sources])
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]


GREEDY = Sampling()


@torch.inference_mode()
def new_tokens(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    sampling: Sampling = GREEDY,
    stop_ids: Collection[int] = (),
    vocab_size: int | None = None,
    is_done: IsDone | None = None,
) -> Iterator[tuple[int, int]]:
    """Yield (prompt's number, token) as each token is chosen. Stop tokens are left out.

    No prompt may be empty. Rows of the embedding from `vocab_size` on are padding, and are chosen
    only as stop tokens. A sequence that ends leaves the batch, and each has its own draws.
    """
    if not prompts:
        return
    longest = max(map(len, prompts))
    padded = [[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    tokens = torch.tensor(padded, device=model.device)
    padding = tokens.new_tensor([[longest - len(prompt)] for prompt in prompts])
    positions = torch.arange(longest, device=model.device) - padding
    documents = (positions >= 0).long() if padding.any() else None
    unused = [i for i in range(model.shape.vocab_size)[vocab_size:] if i not in stop_ids]
    banned = tokens.new_tensor(unused if vocab_size else [])
    seeds = random.Random(sampling.seed)
    sources = [random.Random(seeds.getrandbits(64)) for _ in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    cache = Cache(longest + max_tokens)
    for _ in range(max_tokens):
        logits = model.logits(model.hidden(tokens, documents, cache, positions)[:, -1])
        if not logits.isfinite().all():
            raise TreadleError("The model's logits are not finite, so its weights are damaged.")
        logits = sampling.penalised(logits, ([*prompts[n], *written[n]] for n in active))
        chosen = sampling.choose(
            logits.index_fill_(-1, banned, -math.inf), [sources[number] for number in active]
        )
        going_on = []
        for row, (number, token) in enumerate(zip(active, chosen.tolist(), strict=True)):
            if token not in stop_ids:
                written[number].append(token)
                yield number, token
                if not (is_done and is_done(written[number])):
                    going_on.append(row)
        if not going_on:
            return
        tokens, documents, positions = chosen[:, None], None, positions[:, -1:] + 1
        if len(going_on) < len(active):
            rows = tokens.new_tensor(going_on)
            cache.select(rows)
            tokens, positions, active = tokens[rows], positions[rows], [active[r] for r in going_on]

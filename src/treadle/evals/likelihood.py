"""The log-probability of continuations, with each context computed once for all of its own.

A context and its continuations lie in one sequence, as a trunk and its branches. A branch sees the
trunk and itself, and its positions count on from the trunk's end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.data.rows import IGNORED, Row
from treadle.evals.batching import Batcher
from treadle.model.decoder import Decoder
from treadle.model.masks import LongMask, Mask

MAX_BRANCH_TOKENS = 512  # Attention is quadratic in the whole sequence, masked or not.
CHUNK_LOGITS = 1 << 24
_TRUNK, _PADDING = 0, -1
Ids = Sequence[int]


@dataclass(frozen=True)
class Likelihood:
    log_probability: float
    tokens: int
    is_greedy: bool
    """Each token was the model's first choice."""

    def __add__(self, other: "Likelihood") -> "Likelihood":
        return Likelihood(
            self.log_probability + other.log_probability,
            self.tokens + other.tokens,
            self.is_greedy and other.is_greedy,
        )


_NOTHING = Likelihood(0.0, 0, is_greedy=True)


@dataclass(frozen=True)
class _Tree:
    request: int
    trunk: Ids
    branches: dict[int, Ids]

    def __len__(self) -> int:
        # A branch's last token is only predicted, never read.
        return len(self.trunk) + sum(len(branch) - 1 for branch in self.branches.values())


def continuation_likelihoods(
    model: Decoder, requests: Sequence[tuple[Ids, Sequence[Ids]]], window: int, batcher: Batcher
) -> list[list[Likelihood]]:
    """For each context, the likelihood of each continuation, seeing at most `window` tokens."""
    trees = [tree for n, request in enumerate(requests) for tree in _trees(n, *request, window)]
    totals = [[_NOTHING] * len(continuations) for _, continuations in requests]
    scored = batcher.map(lambda batch: _score_trees(model, batch), trees, len)
    for tree, likelihoods in zip(trees, scored, strict=True):
        for number, likelihood in zip(tree.branches, likelihoods, strict=True):
            totals[tree.request][number] += likelihood
    return totals


def _trees(
    request: int, context: Ids, continuations: Sequence[Ids], window: int
) -> Iterator[_Tree]:
    shared: dict[int, Ids] = {}
    for number, ids in enumerate(continuations):
        if len(context) + len(ids) - 1 > window:
            # In pieces, each with as much of the text before it as fits.
            for start in range(0, len(ids), window):
                piece = ids[start : start + window]
                room = window + 1 - len(piece)
                before = [*context[-room:], *ids[max(0, start - room) : start]]
                yield _Tree(request, before[-room:], {number: piece})
        elif ids:
            if shared and sum(map(len, shared.values())) + len(ids) > MAX_BRANCH_TOKENS:
                yield _Tree(request, context, shared)
                shared = {}
            shared[number] = ids
    if shared:
        yield _Tree(request, context, shared)


@torch.inference_mode()
def _score_trees(model: Decoder, trees: list[_Tree]) -> list[list[Likelihood]]:
    length = max(map(len, trees))
    layout = np.zeros((3, len(trees), length), np.int64)
    layout[2] = _PADDING
    predictors: list[int] = []
    for row, tree in enumerate(trees):
        end = fork = len(tree.trunk)
        layout[:, row, :fork] = tree.trunk, range(fork), [_TRUNK] * fork
        for number, branch in enumerate(tree.branches.values(), 1):
            read = len(branch) - 1
            start, end = end, end + read
            layout[:, row, start:end] = branch[:-1], range(fork, fork + read), [number] * read
            predictors += (row * length + place for place in (fork - 1, *range(start, end)))
    tokens, positions, parts = torch.from_numpy(layout).to(model.device)
    has_forks = any(len(tree.branches) > 1 for tree in trees)

    def mask_of(window: int | None) -> Mask:
        if has_forks:
            return LongMask(parts, _TRUNK, window, positions).held(model.dtype)
        if window and window < length:
            return LongMask(torch.zeros_like(parts), window=window).held(model.dtype)
        return None

    states = model.hidden_under(mask_of, tokens, positions).flatten(0, 1)[predictors]
    branches = [branch for tree in trees for branch in tree.branches.values()]
    targets = tokens.new_tensor([token for branch in branches for token in branch])
    likelihoods = iter(_likelihoods(model, states, targets, [len(b) for b in branches]))
    return [[next(likelihoods) for _ in tree.branches] for tree in trees]


@torch.inference_mode()
def row_likelihoods(model: Decoder, rows: list[Row]) -> list[Likelihood]:
    """The likelihood of each row's targets, as training sees them."""
    layout = np.zeros((3, len(rows), max(len(row.tokens) for row in rows)), np.int64)
    layout[1] = IGNORED
    for number, row in enumerate(rows):
        layout[:2, number, : len(row.tokens)] = row.tokens, row.targets
        if row.starts is not None:
            layout[2, number, row.starts] = 1
    tokens, targets, starts = torch.from_numpy(layout).to(model.device)
    states = model.hidden(tokens, starts.cumsum(1) if layout[2].any() else None)
    counted = layout[1] != IGNORED
    places = torch.from_numpy(np.flatnonzero(counted)).to(model.device)
    states, targets = states.flatten(0, 1)[places], targets.flatten()[places]
    return _likelihoods(model, states, targets, counted.sum(1).tolist())


def _likelihoods(
    model: Decoder, states: Tensor, targets: Tensor, sizes: list[int]
) -> list[Likelihood]:
    """Sums over consecutive spans of `sizes` targets. The logits exist a chunk at a time."""
    rows = max(256, CHUNK_LOGITS // model.shape.vocab_size)
    chosen, greedy = [], []
    for chunk, ids in zip(states.split(rows), targets.split(rows), strict=True):
        logits = model.logits(chunk)
        own, highest = logits.gather(1, ids[:, None])[:, 0], logits.amax(1)
        chosen.append(own - highest - logits.sub_(highest[:, None]).exp_().sum(1).log())
        greedy.append(own == highest)
    spans = zip(
        torch.cat(chosen).cpu().double().split(sizes),
        torch.cat(greedy).cpu().split(sizes),
        strict=True,
    )
    return [Likelihood(logs.sum().item(), len(logs), bool(best.all())) for logs, best in spans]

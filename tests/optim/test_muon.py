"""Muon over stacks and over ranks, against PyTorch's, which takes one whole matrix at a time."""

import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from types import SimpleNamespace

import pytest
import torch

from treadle.architecture.parameters import ParameterSpec
from treadle.optim import muon
from treadle.parallel import team
from treadle.parallel.slices import ParameterSlice

SIZES = [(6, 10)] * 5 + [(10, 6)] * 3 + [(3, 4), (4, 6, 10), (4, 6, 10), (3, 10, 6)]
STEPS, LR, DECAY = 3, 0.05, 0.3


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, generator=generator) for size in SIZES]


@pytest.fixture
def expected(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # Or it would leave fp32.

    def matrices(tensors):
        return [matrix for x in tensors for matrix in x.view(-1, *x.shape[-2:])]

    weights = drawn(0)
    parameters = matrices(weights)
    optimizer = torch.optim.Muon(
        parameters, lr=LR, momentum=0.9, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"
    )
    for step in range(1, STEPS + 1):
        for parameter, grad in zip(parameters, matrices(drawn(step)), strict=True):
            parameter.grad = grad / 2
        optimizer.step()
    return weights


def train(region_of, group=None, per_node=1):
    """One rank's parts. Each good step is followed by one that must leave no trace."""
    regions, parts = [region_of(size) for size in SIZES], []
    for number, (whole, region) in enumerate(zip(drawn(0), regions, strict=True)):
        spec = ParameterSpec(str(number), tuple(whole.shape), "matrices")
        parameter = torch.nn.Parameter(whole[region].clone())
        parts.append(ParameterSlice(spec, parameter, tuple(extent.start for extent in region)))
    decayed = {part.name for part in parts}
    rule = muon.Muon(parts, 0.9, decayed, torch.float32, team.Team(parts, group, per_node))
    for step in range(1, STEPS + 1):
        for divisor in torch.tensor([2.0, torch.nan]):
            for part, grad, region in zip(parts, drawn(step), regions, strict=True):
                part.parameter.grad = grad[region].clone()
            rule.update(LR, DECAY, divisor, divisor.isnan())
    return parts


def assert_matches(parts, expected):
    for part, whole in zip(parts, expected, strict=True):
        torch.testing.assert_close(part.weight, whole[part.region], atol=1e-5, rtol=0)


@pytest.mark.parametrize("limit", [1, 130, 1 << 24])
def test_stacks_and_experts_match_single_matrices(monkeypatch, expected, limit):
    monkeypatch.setattr(muon, "_STACK_ELEMENTS", limit)
    assert_matches(train(lambda size: tuple(slice(0, n) for n in size)), expected)


class Links:
    """torch.distributed among threads, which counts the values that are sent."""

    def __init__(self, ranks):
        self.queues = {(a, b): Queue() for a in range(ranks) for b in range(ranks)}
        self.sent, self.board, self.barrier = Counter(), {}, threading.Barrier(ranks)

    def all_gather_object(self, values, value, group):
        self.board[group.rank()] = value
        self.barrier.wait(10)
        values[:] = [self.board[rank] for rank in range(len(values))]

    def isend(self, values, me, peer):
        assert values.is_contiguous()
        self.sent[me, peer] += values.numel()
        self.queues[me, peer].put(values.clone())
        return lambda: None

    def irecv(self, values, me, peer):
        assert values.is_contiguous()
        return lambda: values.copy_(self.queues[peer, me].get(timeout=10).view_as(values))

    def P2POp(self, operation, values, group, group_peer):
        return SimpleNamespace(wait=operation(values, group.rank(), group_peer))

    batch_isend_irecv = list


@pytest.mark.parametrize("limit", [1, 1 << 24])
@pytest.mark.parametrize(
    ("replicate", "shard", "tensor", "per_node"),
    [(1, 4, 1, 4), (4, 1, 1, 4), (4, 1, 1, 1), (2, 2, 1, 4), (2, 3, 1, 2), (2, 2, 2, 4)],
)
def test_ranks_share_the_work_and_send_a_matrix_once(
    monkeypatch, expected, replicate, shard, tensor, per_node, limit
):
    ranks, done = replicate * shard * tensor, defaultdict(int)
    links, real = Links(ranks), muon.orthogonalise

    def counted(matrices):
        done[threading.get_ident()] += matrices.numel()
        return real(matrices)

    def cut(length, pieces, piece):
        each = -(-length // pieces)
        return slice(min(length, piece * each), min(length, (piece + 1) * each))

    def on_rank(rank):
        def region_of(size):
            first, last = cut(size[0], shard, rank // tensor % shard), size[-1]
            return first, *(slice(0, n) for n in size[1:-1]), cut(last, tensor, rank % tensor)

        return train(region_of, SimpleNamespace(rank=lambda: rank, size=lambda: ranks), per_node)

    monkeypatch.setattr(team, "dist", links)
    monkeypatch.setattr(muon, "orthogonalise", counted)
    monkeypatch.setattr(muon, "_STACK_ELEMENTS", limit)
    with ThreadPoolExecutor(ranks) as pool:
        for parts in pool.map(on_rank, range(ranks)):
            assert_matches(parts, expected)

    members = max(per_node, shard * tensor)
    assert len(done) == ranks
    assert all(a // members == b // members for a, b in links.sent)
    in_teams = 2 * STEPS * sum(x.numel() for x in expected) * ranks // members
    copies = members // (shard * tensor)
    assert sum(links.sent.values()) <= in_teams * (1 + copies) * (1 - 1 / members) * 1.1
    if shard == 1 or copies == 1:  # Else each copy of an expert is orthogonalised where it lies.
        assert sum(done.values()) == in_teams

"""Passes that are laid out as one sequence of a few lengths, as for compiled fine-tuning."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from treadle.data.rows import IGNORED, Row
from treadle.model.build import build_model
from treadle.model.init import RandomWeights
from treadle.planning.lengths import MOST_LENGTHS, padded_lengths, tokens_in
from treadle.recipe.model import Model
from treadle.training.feed import Packing


def examples(random, count, typical, seq_len):
    """Their lengths have a long tail, as those of real chats do."""
    rows = []
    for length in random.lognormal(np.log(typical), 0.8, count).clip(2, seq_len).astype(int):
        tokens = random.integers(50, size=length + 1)
        targets = np.where(np.arange(length) < length // 2, IGNORED, tokens[1:])
        rows.append(Row(tokens[:-1], targets))
    return rows


def by_row(model, passes):
    """Each row's log-probabilities by its tokens, each group's rows, and the gradients."""
    found, groups = {}, set()
    model.zero_grad()
    for batch in passes:
        values = model(
            batch.tokens,
            batch.documents,
            lambda states, head, _, batch=batch: model.loss.log_probs(states, head, batch.targets),
        )
        values.sum().backward()
        keys = [row.tokens.tobytes() for row in batch.rows]
        counts = [int((row.targets >= 0).sum()) for row in batch.rows]
        found |= dict(zip(keys, values.detach().split(counts), strict=True))
        groups |= {tuple(keys[place] for place in group) for group in batch.groups}
    return found, groups, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("count", [1, 3, 24])
@pytest.mark.parametrize("in_pairs", [False, True])
def test_each_row_gets_the_loss_and_the_gradient_that_it_has_alone(count, in_pairs):
    settings = Model(width=32, layers=2, heads=2, ffn=48, vocab_size=50, window={"size": 9})
    model = build_model(settings.shape(), RandomWeights(settings.shape(), settings.init, seed=0))
    model.requires_grad_()
    random = np.random.default_rng(count)
    rows = examples(random, count, 20, 48)
    if in_pairs:
        others = examples(random, count, 30, 48)
        rows = [replace(row, partners=(other,)) for row, other in zip(rows, others, strict=True)]
    packing = Packing(48, 3, fixed_size=True, lengths=[16, 40])
    passes = [*packing.passes([rows]), packing.idle_pass()]
    assert {batch.tokens.shape for batch in passes} <= {(1, n) for n in (16, 40, 80, 144)}
    values, groups, gradients = by_row(model, passes)

    members = [replace(member, partners=()) for row in rows for member in row.group]
    alone = [batch for member in members for batch in Packing(48, 1).passes([[member]])]
    expected, _, expected_gradients = by_row(model, alone)
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-3, rtol=1e-4)
    assert groups == {tuple(m.tokens.tobytes() for m in row.group) for row in rows if in_pairs}


def test_packed_workers_keep_their_own_rows():
    first, second = (examples(np.random.default_rng(n), n, 10, 48) for n in (1, 5))
    (batch,) = Packing(48, 3, fixed_size=True, lengths=[16]).passes([first, second])
    assert len(batch.tokens) == 2
    own_ids = batch.targets.select(batch.tokens).split(batch.targets.counts)
    for ids, rows in zip(own_ids, (first, second), strict=True):
        assert sorted(ids.tolist()) == sorted(t for r in rows for t in r.tokens[r.targets >= 0])


@pytest.mark.parametrize(("batch_size", "typical", "sequences"), [(32, 150, 32), (64, 600, 4)])
def test_a_few_lengths_leave_little_padding_in_later_steps(batch_size, typical, sequences):
    random = np.random.default_rng(0)
    steps = [examples(random, batch_size, typical, 4096) for _ in range(256)]
    lengths = padded_lengths(steps[:128], 4096, sequences)
    packing = Packing(4096, sequences, fixed_size=True, lengths=lengths)
    sizes = [batch.tokens.numel() for rows in steps[128:] for batch in packing.passes([rows])]
    assert len(set(sizes)) <= MOST_LENGTHS + 1
    assert sum(sizes) < 1.12 * sum(map(tokens_in, steps[128:]))

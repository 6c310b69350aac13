import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from treadle.model.build import build_model
from treadle.model.chunks import chunk_rows
from treadle.model.decoder import Decoder
from treadle.model.init import RandomWeights
from treadle.model.loss import FusedLoss, Targets
from treadle.recipe.model import Init, Model

SHAPE = Model(width=48, layers=2, heads=4, kv_heads=2, ffn=80, qk_norm=True, qkv_bias=True).shape(
    200
)


def trainable(device="cpu"):
    return build_model(SHAPE, RandomWeights(SHAPE, Init(std=0.1), 0), device).requires_grad_()


def gradients(model, tokens, documents=None, targets=None):
    model.zero_grad()
    targets = Targets.of((tokens.roll(-1, 1) if targets is None else targets).numpy())
    loss = model(tokens, documents, targets)
    loss.sum().backward()
    return [loss.detach(), *(parameter.grad.clone() for parameter in model.parameters())]


def test_the_schema_knows_the_models_parameters():
    assert {n: tuple(p.shape) for n, p in Decoder(SHAPE).named_parameters()} == SHAPE.tensors()
    assert SHAPE.parameters == sum(map(math.prod, SHAPE.tensors().values()))


@pytest.mark.parametrize(("z_loss", "cap"), [(0, None), (0.1, None), (0.1, 3.0)])
@pytest.mark.parametrize("rows", [1, 700, 1300])
def test_the_fused_loss_is_cross_entropy(monkeypatch, z_loss, cap, rows):
    monkeypatch.setattr("treadle.model.loss.chunk_rows", lambda *_: 512)
    torch.manual_seed(0)
    hidden, head = (
        torch.randn(1, rows + 5, 16, requires_grad=True),
        torch.randn(50, 16, requires_grad=True),
    )
    ids = torch.randint(50, (1, rows + 5))
    ids[0, 1:6] = -100
    fused = FusedLoss()
    fused.z_loss, fused.cap = z_loss, cap
    total = fused(hidden, head, Targets.of(ids.numpy(), scales=(0.25,)))
    logits = hidden[0] @ head.T
    if cap:
        logits = cap * torch.tanh(logits / cap)
    expected = F.cross_entropy(logits, ids[0], reduction="sum")
    penalty = logits.logsumexp(1)[ids[0] >= 0].square().sum()
    torch.testing.assert_close(total[0], expected)
    torch.testing.assert_close(
        torch.autograd.grad(0.25 * total.sum(), (hidden, head)),
        torch.autograd.grad(0.25 * (expected + z_loss * penalty), (hidden, head)),
        atol=1e-4,
        rtol=1e-4,
    )


@given(st.integers(1, 300_000), st.integers(1, 100_000))
def test_a_cpus_chunk_grows_only_where_there_are_several(vocab_size, tokens):
    smallest, rows = chunk_rows("cpu", vocab_size), chunk_rows("cpu", vocab_size, tokens)
    assert rows == smallest or smallest < rows < tokens
    assert rows == 512 or 4 * rows * vocab_size <= 128 << 20
    assert chunk_rows("cuda", vocab_size, tokens) == chunk_rows("cuda", vocab_size)


def test_the_20m_model_takes_twice_the_rows_from_two_sequences_up():
    assert [chunk_rows("cpu", 32_000, tokens) for tokens in (1024, 2048)] == [512, 1024]


def test_masked_documents_train_as_if_each_were_alone():
    torch.manual_seed(0)
    model, tokens, targets = trainable(), torch.randint(200, (1, 40)), torch.randint(200, (1, 40))
    lengths = [13, 1, 26]
    documents = torch.from_numpy(np.repeat(range(3), lengths))[None]
    pairs = zip(tokens.split(lengths, 1), targets.split(lengths, 1), strict=True)
    alone = [gradients(model, part, targets=following) for part, following in pairs]
    summed = [sum(each) for each in zip(*alone, strict=True)]
    torch.testing.assert_close(
        gradients(model, tokens, documents, targets), summed, atol=1e-4, rtol=1e-4
    )


@given(
    st.integers(0, 200),
    st.integers(0, 200),
    st.integers(0, 47),
    st.sampled_from(["gpt2", "mitchell"]),
)
def test_a_slice_of_the_initial_weights_is_that_of_the_whole(a, b, column, name):
    weights, region = (
        RandomWeights(SHAPE, Init(name=name), 3),
        (slice(min(a, b), max(a, b)), slice(column, 48)),
    )
    assert weights.read("model.embed_tokens.weight", region).equal(
        weights.read("model.embed_tokens.weight")[region]
    )


def test_initial_weights_depend_on_the_seed_and_the_name_alone():
    name, other = (f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1))
    bigger = SHAPE.model_copy(update={"vocab_size": 999, "tie_embeddings": False})
    weights = RandomWeights(SHAPE, Init(), 1)
    assert weights.read(name).equal(RandomWeights(bigger, Init(), 1).read(name))
    assert not weights.read(name).equal(weights.read(other))
    assert not weights.read(name).equal(RandomWeights(SHAPE, Init(), 2).read(name))


CUT = 0.98658  # The deviation of a unit normal that is cut at 3.


@pytest.mark.parametrize(
    ("init", "name", "std", "bound"),
    [
        ({}, "model.embed_tokens.weight", 0.02, None),
        ({}, "model.layers.2.mlp.down_proj.weight", 0.005, None),
        ({"name": "lingua"}, "model.layers.2.self_attn.q_proj.weight", CUT / 16, 3 / 16),
        ({"name": "lingua"}, "model.layers.2.self_attn.o_proj.weight", 1 / 16 / 6**0.5, None),
        (
            {"name": "lingua", "depth": "global"},
            "model.layers.2.mlp.down_proj.weight",
            CUT / 32 / 18**0.5,
            3 / 32 / 18**0.5,
        ),
        ({"name": "lingua", "std": 0.01}, "lm_head.weight", CUT / 16, 3 / 16),
        ({"name": "mitchell"}, "lm_head.weight", CUT / 16, 3 / 16),
        (
            {"name": "mitchell"},
            "model.layers.2.self_attn.o_proj.weight",
            CUT / (2 * 256 * 3) ** 0.5,
            3 / (2 * 256 * 3) ** 0.5,
        ),
    ],
)
def test_initialisations_have_their_published_spread(init, name, std, bound):
    shape = Model(width=256, layers=8, ffn=1024, tie_embeddings=False).shape(512)
    values = RandomWeights(shape, Init(**init), 0).read(name)
    assert values.std().item() == pytest.approx(std, rel=0.008)
    assert (
        values.abs().max() > 3.5 * std
        if bound is None
        else 0.99 * bound < values.abs().max() <= bound * 1.00001
    )


@pytest.mark.parametrize("factor", [0.0, -3.0])
def test_the_loss_honours_its_incoming_gradient(factor):
    torch.manual_seed(0)
    model, tokens = Decoder(SHAPE), torch.randint(SHAPE.vocab_size, (2, 9))
    parameters = [torch.nn.init.normal_(each, std=0.2) for each in model.parameters()]
    fused = model(tokens, None, Targets.of(tokens.numpy())).sum()
    logits = model.logits(model.hidden(tokens)).flatten(0, 1)
    plain = torch.nn.functional.cross_entropy(logits, tokens.flatten(), reduction="sum")
    found, expected = (torch.autograd.grad(factor * loss, parameters) for loss in (fused, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

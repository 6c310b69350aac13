"""Each CPU kernel against the plain computation."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.kernels.cpu import rows
from treadle.kernels.cpu.block_products import OwnProducts, Products
from treadle.kernels.cpu.blocked_attention import blocked_attend, first_keys_mask
from treadle.kernels.cpu.linears import mixed_linear, onednn_linear, own_linear
from treadle.kernels.selection import Kernels
from treadle.kernels.trials import fastest_kernels
from treadle.model.attention import attend
from treadle.model.build import build_model
from treadle.model.decoder import Decoder
from treadle.model.init import RandomWeights
from treadle.model.loss import Targets
from treadle.model.masks import dense_mask
from treadle.model.operations import Operations
from treadle.parallel.workers import pack_workers
from treadle.recipe.data import Data
from treadle.recipe.model import Init, Model

HEAD_DIM = 16
FUSED = Kernels(blocked_attention=True, fused=True)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
with_each_product = pytest.mark.parametrize(
    "product",
    [
        pytest.param({"own_products": True}, id="own"),
        pytest.param({"onednn": True}, id="onednn", marks=needs_onednn),
        pytest.param(
            {"onednn": True, "plain_weight_gradients": True}, id="mixed", marks=needs_onednn
        ),
    ],
)
in_both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def operands(length, kv_heads=2, head_dim=HEAD_DIM):
    """Queries, keys, values, and the gradient of the output."""
    sizes = [(2, length, heads, head_dim) for heads in (4, kv_heads, kv_heads, 4)]
    return [torch.randn(size).transpose(1, 2) for size in sizes]


def results(kernel, tensors, mask):
    *inputs, grad = (tensor.detach().requires_grad_() for tensor in tensors)
    output = kernel(*inputs, mask)
    return [each.double() for each in (output, *torch.autograd.grad(output, inputs, grad))]


def assert_is_attention(tensors, dtype, documents=None):
    tensors = [tensor.to(dtype) for tensor in tensors]
    ours = plain = None
    if documents is not None:
        ours, plain = first_keys_mask(documents, dtype), dense_mask(documents, torch.float64)
    tolerance = 2e-5 if dtype == torch.float32 else 5e-2
    exact = results(attend, [tensor.double() for tensor in tensors], plain)
    torch.testing.assert_close(
        results(blocked_attend, tensors, ours), exact, atol=tolerance, rtol=tolerance
    )


def loss_and_gradients(kernels, dtype, *, length, masked=False, workers=0, passes=1, **sizes):
    """Of a small model with uneven sizes, in which no gain is 1 and no bias 0."""
    torch.manual_seed(length)
    sizes = {"width": 44, "layers": 2, "heads": 4, "head_dim": HEAD_DIM, "ffn": 52} | sizes
    model = Decoder(Model(**sizes).shape(203), dtype)
    if workers:
        pack_workers(model, workers)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in name, std=0.15)
    kernels.install(model)
    for tokens in torch.randint(203, (passes, 2, length)):
        documents = (torch.rand(2, length) < 0.05).cumsum(1) if masked else None
        targets = Targets.of(tokens.roll(-1, 1).numpy(), (1.0,) * max(1, workers))
        loss = model(tokens, documents, targets)
        loss.sum().backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters()}


def assert_fused_is_plain(kernels, dtype, **case):
    plain = loss_and_gradients(Kernels(), torch.float32, **case)
    tolerance = 2e-5 if dtype == torch.float32 else 5e-2
    for name, ours in loss_and_gradients(kernels, dtype, **case).items():
        assert (ours - plain[name]).norm() <= tolerance * plain[name].norm(), name


@in_both_types
@settings(max_examples=25)
@given(st.integers(1, 300), st.sampled_from([1, 2, 4]), st.sampled_from([None, 0.01, 0.3]))
def test_blocked_attention_is_attention(gcc, dtype, length, kv_heads, ends):
    """Seen in other trainers: packed examples see each other."""
    torch.manual_seed(length)
    documents = ends and (torch.rand(2, length) < ends).cumsum(1)
    assert_is_attention(operands(length, kv_heads), dtype, documents)


@pytest.mark.parametrize(
    ("instructions", "head_dim"), [("x86-64", 6), ("haswell", 80), ("native", 128)]
)
def test_other_processors_and_head_sizes(build_for, instructions, head_dim):
    build_for(instructions)
    torch.manual_seed(0)
    documents = (torch.rand(2, 150) < 0.02).cumsum(1)
    assert_is_attention(operands(150, head_dim=head_dim), torch.bfloat16, documents)
    assert_fused_is_plain(FUSED, torch.bfloat16, length=70, head_dim=head_dim)


def test_scores_far_apart_neither_overflow_nor_vanish(gcc):
    torch.manual_seed(0)
    queries, keys, values, _ = operands(200)
    exact = attend(queries.double() * 100, keys.double(), values.double(), None).float()
    ours = blocked_attend(queries * 100, keys, values, None)
    torch.testing.assert_close(ours, exact, atol=1e-3, rtol=0)


@in_both_types
def test_a_document_is_deaf_to_the_one_before_and_threads_change_nothing(gcc, dtype):
    torch.manual_seed(0)
    mask = first_keys_mask((torch.arange(200) >= 90).long().expand(2, -1), 0)
    tensors = [tensor.to(dtype) for tensor in operands(200)]
    edited = [torch.cat([x[:, :, :90] * 7, x[:, :, 90:]], dim=2) for x in tensors]
    before, threads = results(blocked_attend, tensors, mask), torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        after = results(blocked_attend, edited, mask)
    finally:
        torch.set_num_threads(threads)
    assert all(a[:, :, 90:].equal(b[:, :, 90:]) for a, b in zip(before, after, strict=True))


@in_both_types
@pytest.mark.parametrize("spoiled", range(3))
def test_attention_does_not_hide_a_nan(gcc, dtype, spoiled):
    tensors = [tensor.to(dtype) for tensor in operands(100)[:3]]
    tensors[spoiled][0, 0, 70, 3] = torch.nan
    assert blocked_attend(*tensors, None)[0, 0, 70].isnan().any()


def test_without_a_compiler_a_run_keeps_to_pytorchs_attention(rebuilt, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    shape = Model(width=128, layers=1, heads=2).shape(64)
    data = Data(seq_len=256, sources={"text": "unread.txt"}, cache_dir=str(tmp_path))
    assert fastest_kernels(shape, data, 2, torch.bfloat16) == Kernels()


@with_each_product
@pytest.mark.parametrize("masked", [False, True])
def test_the_fast_kernels_give_the_plain_gradients(gcc, masked, product):
    torch.manual_seed(0)
    shape = Model(width=64, layers=2, heads=4, kv_heads=2, qk_norm=True, qkv_bias=True).shape(200)
    tokens = torch.randint(200, (2, 150))
    documents = (torch.rand(2, 150) < 0.02).cumsum(1) if masked else None

    def gradients(kernels):
        model = build_model(shape, RandomWeights(shape, Init(std=0.1), 0)).requires_grad_()
        kernels.install(model)
        loss = model(tokens, documents, Targets.of(tokens.roll(-1, 1).numpy()))
        return [loss, *torch.autograd.grad(loss.sum(), list(model.parameters()))]

    fast = Kernels(blocked_attention=True, **product)
    torch.testing.assert_close(gradients(fast), gradients(Kernels()), atol=2e-4, rtol=1e-4)


@needs_onednn
@pytest.mark.parametrize("fast", [own_linear, onednn_linear, mixed_linear])
def test_the_fast_product_serves_packed_workers(gcc, fast):
    x, weight = torch.randn(6, 5, 8, requires_grad=True), torch.randn(3, 7, 8, requires_grad=True)
    outputs = [multiply(x, weight) for multiply in (Operations().linear, fast)]
    results = ([y, *torch.autograd.grad(y.square().sum(), (x, weight))] for y in outputs)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@in_both_types
@settings(max_examples=25)
@given(
    length=st.integers(20, 150),
    kv_heads=st.sampled_from([1, 2, 4]),
    workers=st.integers(0, 2),
    passes=st.integers(1, 2),
    masked=st.booleans(),
    qkv_bias=st.booleans(),
    tie_embeddings=st.booleans(),
)
def test_fused_blocks_give_the_plain_gradients(gcc, dtype, **case):
    assert_fused_is_plain(FUSED, dtype, **case)


@with_each_product
@pytest.mark.parametrize("workers", [0, 2])
def test_fused_blocks_take_the_fast_product(gcc, workers, product):
    case = {"length": 70, "workers": workers, "passes": 2, "kv_heads": 2, "qkv_bias": True}
    assert_fused_is_plain(replace(FUSED, **product), torch.float32, **case)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_own_product_serves_bf16(gcc, workers, fused):
    kernels = replace(FUSED, fused=fused, own_products=True)
    if not kernels.are_available(torch.bfloat16, HEAD_DIM):
        pytest.skip("needs a processor that multiplies bf16")
    case = {"length": 71, "workers": workers, "passes": 2, "kv_heads": 2, "qkv_bias": True}
    assert_fused_is_plain(kernels, torch.bfloat16, **case)


@in_both_types
@settings(max_examples=15)
@given(
    length=st.integers(1, 80),
    kv_heads=st.sampled_from([1, 4]),
    workers=st.integers(0, 2),
    masked=st.booleans(),
    qkv_bias=st.booleans(),
)
def test_nothing_reads_a_queued_result_too_soon(gcc, dtype, **case):
    kernels = replace(FUSED, own_products=True)
    if not kernels.are_available(dtype, HEAD_DIM):
        pytest.skip("needs a processor that multiplies bf16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OwnProducts, "queue", Products.queue)
        at_once = loss_and_gradients(kernels, dtype, **case)
    torch.use_deterministic_algorithms(True)  # Fills new tensors with NaN.
    try:
        queued = loss_and_gradients(kernels, dtype, **case)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(queued, at_once, atol=0, rtol=0)


@in_both_types
def test_the_gate_and_the_exponential_hold_at_the_extremes(gcc, dtype):
    x = torch.tensor([[-1e4, -90, -20, 0, 20, 90, 1e4] * 5], dtype=dtype)
    torch.testing.assert_close(rows.gate(torch.cat([x, x], dim=1)), x * x * x.sigmoid())
    _, tops, sums = rows.exponentiate(x)
    assert (tops.item(), sums.item()) == (torch.tensor(1e4, dtype=dtype).item(), 5)


@in_both_types
@pytest.mark.parametrize("column", [0, 20, 39])
def test_the_row_kernels_do_not_hide_a_nan(gcc, dtype, column):
    x = torch.ones(1, 40)
    x[0, column] = torch.nan
    assert rows.norm(x, torch.ones(40), 1e-5, dtype).isnan().all()
    assert rows.gate(x.to(dtype)).isnan().any()
    assert rows.exponentiate(x.to(dtype))[2].isnan().all()


def test_a_second_backward_pass_through_a_fused_block_is_refused(gcc):
    shape = Model(width=32, layers=1, heads=2).shape(50)
    model = build_model(shape, RandomWeights(shape, Init(), 0)).requires_grad_()
    FUSED.install(model)
    total = model.hidden(torch.zeros(1, 8, dtype=torch.long)).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified"):
        total.backward()


@needs_onednn
@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [
        ({own_linear: 1.2}, Kernels(own_products=True)),
        ({own_linear: 1.3}, Kernels()),
        ({own_linear: 1.3, onednn_linear: 0.95}, Kernels()),
        ({onednn_linear: 0.7}, Kernels(onednn=True)),
    ],
)
def test_a_library_must_win_its_trial_clearly(gcc, monkeypatch, tmp_path, seconds, chosen):
    monkeypatch.setattr("treadle.kernels.trials._seconds", lambda each, _: seconds.get(each, 1))
    shape = Model(width=128, layers=1, heads=2).shape(64)
    data = Data(seq_len=32, sources={"text": "unread.txt"}, cache_dir=str(tmp_path))
    assert fastest_kernels(shape, data, 2, torch.float32) == chosen

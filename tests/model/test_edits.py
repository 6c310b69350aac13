"""The CPU's kernels give way to whatever was edited in Python."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import treadle
from support.runs import metrics
from support.tiny import tiny_recipe
from treadle.kernels.comparison import as_far_as_they_agree, as_far_as_they_agree_on_gpu
from treadle.kernels.cpu import fused_block
from treadle.kernels.selection import Kernels
from treadle.model import decoder, operations
from treadle.model.layers import Linear
from treadle.model.operations import Operations
from treadle.recipe.model import Model

FUSED = Kernels(blocked_attention=True, fused=True)
SHAPE = Model(width=128, layers=4, qkv_bias=True).shape(256)


def with_gelu(self, x):
    return self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x))


def within_a_window(queries, keys, values, *_):
    sees = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril().triu(-999)
    return F.scaled_dot_product_attention(queries, keys, values, sees, enable_gqa=True)


@pytest.mark.parametrize(("layers", "head_dim"), [(1, 64), (36, 128), (80, 128)])
def test_the_model_as_it_is_keeps_its_kernels(layers, head_dim):
    shape = SHAPE.model_copy(update={"layers": layers, "head_dim": head_dim, "rope_theta": 1e6})
    assert as_far_as_they_agree(FUSED, shape, 640) == FUSED


def test_an_edit_to_one_late_block_ends_the_fusing(monkeypatch):
    forward = decoder.Block.forward

    def edited(self, *inputs):
        return forward(self, *inputs) * (1.02 if self.self_attn.layer == 2 else 1)

    monkeypatch.setattr(decoder.Block, "forward", edited)
    assert as_far_as_they_agree(FUSED, SHAPE, 128) == Kernels(blocked_attention=True)


def test_an_edit_to_the_attention_ends_its_kernel_too(monkeypatch):
    monkeypatch.setattr(operations, "attend", within_a_window)
    assert as_far_as_they_agree(FUSED, SHAPE, 1024) == Kernels()


def test_an_edit_to_the_mask_is_seen_by_a_masked_run(monkeypatch):
    monkeypatch.setattr(Operations, "mask", lambda *_: None)
    assert as_far_as_they_agree(FUSED, SHAPE, 128) == FUSED
    assert as_far_as_they_agree(FUSED, SHAPE, 128, masked=True) == Kernels()


@pytest.mark.parametrize("matmuls", ["own_products", "onednn"])
@pytest.mark.parametrize("others", [Kernels(), FUSED])
def test_an_edit_to_the_matmul_ends_its_kernel(monkeypatch, capsys, matmuls, others):
    kernels = replace(others, **{matmuls: True})
    assert as_far_as_they_agree(kernels, SHAPE, 64) == kernels
    monkeypatch.setattr(Operations, "linear", lambda _, x, weight: F.linear(x, weight.tanh()))
    assert as_far_as_they_agree(kernels, SHAPE, 64) == replace(others, fused=False)
    assert "without the CPU's matmul kernel" in capsys.readouterr().err


def test_an_edit_to_the_norm_ends_the_fusing(monkeypatch):
    monkeypatch.setattr(Operations, "norm", lambda _, x, gain, eps: F.layer_norm(x, gain.shape))
    assert as_far_as_they_agree(FUSED, SHAPE, 64) == Kernels(blocked_attention=True)


@pytest.mark.parametrize("change", ["subclass", "hook"])
def test_only_known_modules_without_hooks_are_fused(change):
    called = []

    class Watched(Linear):
        def forward(self, x):
            called.append(True)
            return super().forward(x)

    model = decoder.Decoder(SHAPE)
    mlp = model.blocks[1].mlp
    if change == "subclass":
        mlp.up_proj = Watched(SHAPE.width, SHAPE.ffn)
    FUSED.install(model)
    if change == "hook":
        mlp.register_forward_pre_hook(lambda *_: called.append(True))
    model.hidden(torch.zeros(1, 8, dtype=torch.long))
    assert called == [True]


@pytest.mark.parametrize("others", [{"gossip.workers": 2}, {"parallel.cpu_offload": True}])
def test_a_run_follows_a_hooks_change_to_a_block(tmp_path, monkeypatch, others):
    class Edit(treadle.Hook):
        def on_start(self, run):
            self.blocks = run.model.blocks

        def on_step(self, report):
            fused.append(len(calls))
            calls.clear()
            if report.step == 1:
                self.blocks[0].mlp.gating = lambda gate, up: gate.relu() * up
            if report.step == 2:
                self.blocks[1].mlp = torch.nn.Sequential(self.blocks[1].mlp)

    calls, fused, add_branch = [], [], fused_block._add_branch
    monkeypatch.setattr(fused_block, "_add_branch", lambda *x: calls.append(1) or add_branch(*x))
    monkeypatch.setattr("treadle.training.choices.fastest_kernels", lambda *_: FUSED)
    sizes = {"model.width": 128, "train.steps": 3, "data.validation_fraction": 0}
    treadle.train(tiny_recipe(tmp_path, sizes | others), tmp_path / "run", hooks=[Edit()])
    assert fused[0] >= 2 * fused[1] > fused[2] == 0


def test_a_run_trains_the_edited_model(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.training.choices.fastest_kernels", lambda *_: FUSED)
    recipe = tiny_recipe(tmp_path, {"model.width": 128, "data.seq_len": 128, "train.steps": 4})
    treadle.train(recipe, tmp_path / "before")
    monkeypatch.setattr(decoder.FeedForward, "forward", with_gelu)
    treadle.train(recipe, tmp_path / "auto")
    treadle.train(recipe.with_overrides(["train.kernels=plain"]), tmp_path / "plain")
    before, auto, plain = (metrics(tmp_path / name, "loss") for name in ("before", "auto", "plain"))
    assert auto == pytest.approx(plain, abs=1e-5)
    assert auto != pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize(
    ("fault", "takes_flex", "compiles"),
    [
        (None, True, True),
        ("ignores the mask", False, True),
        ("does not fit", False, True),
        ("is compiled wrongly", True, False),
    ],
)
def test_the_check_on_a_gpu_tells_rounding_from_a_fault(
    monkeypatch, capsys, fault, takes_flex, compiles
):
    """The CPU's kernel stands in for FlexAttention, which has no backward pass here."""

    def install(kernels, model, _, real=Kernels.install):
        if kernels.flex_attention and fault == "does not fit":
            raise RuntimeError("out of resource: shared memory")
        real(Kernels(blocked_attention=kernels.flex_attention), model)
        if kernels.flex_attention and fault == "ignores the mask":
            model.ops.mask = lambda *_: None

    def compiled(forward):
        return (lambda x, *rest: forward(x.detach(), *rest)) if not compiles else forward

    monkeypatch.setattr(Kernels, "install", install)
    monkeypatch.setattr("treadle.kernels.comparison.compiled", compiled)
    cpu, asked = torch.device("cpu"), Kernels(flex_attention=True)
    taken = as_far_as_they_agree_on_gpu(
        asked, SHAPE, torch.bfloat16, cpu, compiles=True, masked=True
    )
    assert taken == (Kernels(flex_attention=takes_flex), compiles)
    assert ("goes without" in capsys.readouterr().err) == (fault is not None)

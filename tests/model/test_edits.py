"""The CPU's kernels give way to a block or an attention that was edited in Python."""

import pytest
import torch
import torch.nn.functional as F

import treadle
from support.runs import metrics
from support.tiny import tiny_recipe
from treadle.kernels.cpu.comparison import as_far_as_they_agree
from treadle.kernels.selection import Kernels
from treadle.model import decoder
from treadle.recipe.model import Model

FUSED = Kernels(blocked_attention=True, fused=True)
SHAPE = Model(width=128, layers=4, qkv_bias=True).shape(256)


def with_gelu(self, x):
    return self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x))


def within_a_window(queries, keys, values, mask):
    sees = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril().triu(-255)
    return F.scaled_dot_product_attention(queries, keys, values, sees, enable_gqa=True)


@pytest.mark.parametrize(("layers", "head_dim"), [(1, 64), (36, 128), (80, 128)])
def test_the_model_as_it_is_keeps_its_kernels(layers, head_dim):
    shape = SHAPE.model_copy(update={"layers": layers, "head_dim": head_dim, "rope_theta": 1e6})
    assert as_far_as_they_agree(FUSED, shape, 4096) == FUSED


def test_an_edit_to_one_late_block_ends_the_fusing(monkeypatch):
    forward = decoder.Block.forward

    def edited(self, *inputs):
        return forward(self, *inputs) * (1.02 if self.self_attn.layer == 2 else 1)

    monkeypatch.setattr(decoder.Block, "forward", edited)
    assert as_far_as_they_agree(FUSED, SHAPE, 128) == Kernels(blocked_attention=True)


def test_an_edit_to_the_attention_ends_its_kernel_too(monkeypatch):
    monkeypatch.setattr(decoder, "attend", within_a_window)
    assert as_far_as_they_agree(FUSED, SHAPE, 1024) == Kernels()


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

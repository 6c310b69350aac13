"""The block's options together: under every kernel and layout, and in runs of the first edition."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import treadle
from support.models import edit_json, write_tiny_model
from support.runs import assert_identical, metrics, train_on_ranks
from support.tiny import tiny_recipe
from treadle import RecipeError
from treadle.checkpoint.manifest import Manifest
from treadle.formats.find import find_model
from treadle.kernels.comparison import as_far_as_they_agree
from treadle.kernels.limits import has_plain_layers
from treadle.kernels.selection import Kernels
from treadle.model.attention import Softmax, attend
from treadle.model.masks import LongMask, block_mask, dense_mask
from treadle.parallel.layout import DeviceLayout
from treadle.planning.resolve import resolve

OPTIONS = {
    "window": {"size": 5, "pattern": "SL", "rope_theta": 50},
    "rope_scaling": {"name": "yarn", "factor": 2, "original_context": 16},
    "rope_fraction": 0.5,
    "rope_pattern": "RRN",
    "norm_placement": "both",
    "zero_centered_norms": True,
    "qk_norm": "projection",
    "qkv_clip": 1.0,
    "activation": "gelu_tanh",
    "qkv_bias": True,
    "output_bias": True,
    "mlp_bias": True,
    "sinks": True,
    "attention_cap": 2.0,
    "logit_cap": 3.0,
    "embedding_multiplier": 4.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.9,
    "logit_divisor": 0.5,
}
EVERY_OPTION = {f"model.{key}": value for key, value in OPTIONS.items()} | {"model.layers": 3}


def by_definition(queries, keys, values, documents, window, softmax):
    keys, values = (x.repeat_interleave(2, dim=1) for x in (keys, values))
    sees = (documents[:, None, :, None] == documents[:, None, None, :]).tril().triu(1 - window)
    scores = queries @ keys.mT / queries.shape[-1] ** 0.5
    if softmax.cap:
        scores = softmax.cap * (scores / softmax.cap).tanh()
    powers = scores.exp() * sees
    sinks = 0 if softmax.sinks is None else softmax.sinks.exp()[:, :, None, None]
    return powers / (powers.sum(-1, keepdim=True) + sinks) @ values


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [1, 130, 999])
@pytest.mark.parametrize("is_plain", [True, False])
def test_every_mask_gives_windows_caps_and_sinks_by_their_definition(monkeypatch, window, is_plain):
    torch.manual_seed(window)
    monkeypatch.setattr("treadle.model.attention.MASK_QUERIES", 270)
    monkeypatch.setattr("treadle.model.attention._compiled_flex", lambda: flex_attention)
    inputs = [torch.randn(2, heads, 330, 8, requires_grad=True) for heads in (4, 2, 2)]
    documents = (torch.arange(330) >= torch.tensor([[20], [300]])).long()
    sinks = torch.randn(2, 4, requires_grad=True)
    softmax, learned = (Softmax(), inputs) if is_plain else (Softmax(1.5, sinks), [*inputs, sinks])

    def with_gradients(output):
        return output, *torch.autograd.grad(output.square().sum(), learned)

    expected = with_gradients(by_definition(*inputs, documents, window, softmax))
    for mask in (
        dense_mask(documents, torch.float32, None, window),
        LongMask(documents, None, window),
    ):
        found = with_gradients(attend(*inputs, mask, softmax))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():  # On a CPU, FlexAttention has no backward pass.
        mask = block_mask(documents, torch.float32, window)
        found = attend(*(x.detach() for x in inputs), mask, softmax)
    torch.testing.assert_close(found, expected[0], atol=1e-4, rtol=1e-4)


def test_every_layout_trains_every_option_alike(tmp_path):
    common = EVERY_OPTION | {"train.steps": 4, "optimizer.name": "muon", "optimizer.lr": 0.02}
    workers = tiny_recipe(tmp_path, common | {"gossip.workers": 2})
    treadle.train(tiny_recipe(tmp_path, common | {"train.recompute_every": 1}), tmp_path / "one")
    treadle.train(workers, tmp_path / "packed")
    jobs = [
        (tiny_recipe(tmp_path, common | {f"parallel.{name}": 2}), tmp_path / name)
        for name in ("shard", "tensor")
    ]
    train_on_ranks(2, [*jobs, (workers, tmp_path / "spread")])
    for run, like in (("shard", "one"), ("tensor", "one"), ("spread", "packed")):
        for key in ("loss", "grad_norm"):
            expected = metrics(tmp_path / like, key)
            assert len(expected) == 4
            assert metrics(tmp_path / run, key) == pytest.approx(expected, rel=1e-4), (run, key)


def test_only_the_block_that_the_cpp_knows_is_fused(tmp_path):
    def is_fused(key):
        recipe = resolve(tiny_recipe(tmp_path, {f"model.{key}": OPTIONS[key]}))
        return has_plain_layers(recipe, DeviceLayout())

    assert list(filter(is_fused, OPTIONS)) == ["window", "rope_scaling", "qkv_bias"]


@pytest.mark.external
def test_the_fused_block_takes_windows_and_scalings(tmp_path):
    changes = {key: EVERY_OPTION[key] for key in ("model.window", "model.rope_scaling")}
    shape = tiny_recipe(tmp_path, changes | {"model.head_dim": 64}).model.shape(64)
    kernels = Kernels(blocked_attention=True, fused=True)
    assert as_far_as_they_agree(kernels, shape, 300, masked=True) == kernels


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"name": "linear", "beta_fast": 8}}, "beta_fast has no effect"),
        ({"rope_scaling": {"name": "longrope"}}, "each need 4 numbers"),
        ({"rope_fraction": 0.4}, "even size"),
        ({"window": {"size": 4, "pattern": "LLS"}}, "no S among the first 2"),
        ({"window": {"size": 4, "pattern": "local"}}, r"pattern.*\(got local\)$"),
        ({"window": "off"}, "should be a section.*, or should be 'none'"),
        ({"rope_scaling": {"name": "linear", "beta_slow": 2}}, "with name: linear$"),
        ({"rope_scaling": {}, "rope_pattern": "N"}, "rope_scaling has no effect"),
        ({"rope_scaling": {}, "window": {"size": 4, "rope_theta": 9}}, "rope_scaling has no"),
    ],
)
def test_options_that_make_no_sense_are_refused(tmp_path, changes, named):
    with pytest.raises(RecipeError, match=named):
        tiny_recipe(tmp_path, {f"model.{key}": value for key, value in changes.items()})


def test_keys_beside_a_model_are_held_against_that_models_own(tmp_path):
    experts, window = {"count": 4, "active": 2}, {"size": 4, "rope_theta": 9}
    shape = {"experts": experts | {"pattern": "DE"}, "window": window}
    start = {"model": {"from": str(write_tiny_model(tmp_path / "base", shape=shape))}}
    recipe = tiny_recipe(tmp_path, start)
    assert resolve(recipe.with_overrides({"model.experts": experts})) == resolve(recipe)
    with pytest.raises(RecipeError, match=r"model\.experts\.active is 3, but .* has 2\."):
        resolve(recipe.with_overrides({"model.experts": experts | {"active": 3}}))
    with pytest.raises(RecipeError, match="rope_scaling has no effect"):
        resolve(recipe.with_overrides({"model.rope_scaling.name": "linear"}))


def test_a_window_costs_fewer_flops_only_beyond_its_size(tmp_path):
    full = tiny_recipe(tmp_path).model.shape(64)
    half = tiny_recipe(tmp_path, {"model.window": {"size": 8, "pattern": "SL"}}).model.shape(64)
    assert half.flops_per_token(8) == full.flops_per_token(8)
    assert half.flops_per_token(40) == full.flops_per_token(24)


def test_a_run_that_noted_its_window_beside_the_shape_opens_and_goes_on(tmp_path):
    base = write_tiny_model(tmp_path / "base", shape={"qkv_bias": True, "window": {"size": 32}})
    edit_json(base / "config.json", layer_types=None, max_window_layers=1)
    start = {"defaults": 1, "model": {"from": str(base)}, "tokenizer": None, "train.steps": 4}
    recipe, run = tiny_recipe(tmp_path, start), tmp_path / "run"
    treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe, run, stop_at=2)
    checkpoint = run / "checkpoints/step-2"
    manifest = Manifest.read(checkpoint)
    del manifest.recipe["model"]["window"]
    replace(manifest, traits=manifest.traits | {"sliding_window": 32}).write(checkpoint)
    assert [block.window for block in find_model(checkpoint).shape.blocks()] == [None, 32]
    with pytest.raises(treadle.TreadleError, match=r"model\.window"):
        treadle.train(recipe.with_overrides({"model.window.size": 8}), run)
    treadle.train(recipe, run)
    assert_identical(run, tmp_path / "whole")
    assert find_model(run).shape == find_model(base).shape

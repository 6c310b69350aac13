"""A model with a plug-in's block is never taken for a plain one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import treadle
from support.plugins import BLOCK, write_plugin
from support.runs import metrics
from support.slurm import wait_until
from support.tiny import tiny_recipe, write_corpus
from treadle.model.decoder import Decoder
from treadle.planning.resolve import resolve
from treadle.plugins.registry import own_plugins

CHANGED = ["model.block.name=squared_relu", "train.steps=3"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("block")
    with own_plugins():
        treadle.load_plugin(BLOCK)
        watched = ["model.block.power=3", "logging.probe_every=3"]
        treadle.train(tiny_recipe(folder, [*CHANGED, *watched]), folder / "run")
    return folder / "run"


def test_the_loaded_block_computes_what_the_plugin_says(run):
    treadle.load_plugin(BLOCK)
    block = treadle.load(run, "cpu", "fp32").model.blocks[1]
    weights = block.state_dict()
    assert "mlp.gate_proj.weight" not in weights
    assert not weights["mlp_gain.weight"].eq(1).any()
    block.self_attn.forward = lambda x, *context: torch.zeros_like(x)
    x = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))
    normed = F.rms_norm(x, (32,), weights["post_attention_layernorm.weight"], 1e-5)
    inner = (normed @ weights["mlp.up_proj.weight"].T).clamp(min=0) ** 3
    added = weights["mlp_gain.weight"] * (inner @ weights["mlp.down_proj.weight"].T)
    torch.testing.assert_close(block(x) - x, added, rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize("part", [".", "model", "checkpoints/step-3"])
def test_it_loads_only_with_its_plugin_and_is_never_exported(cli, run, tmp_path, part):
    generate = ("generate", run / part, "the", "--max-tokens", 3)
    missing = cli(*generate)
    assert missing.code == 2
    assert "needs the plug-in squared_relu.py@sha256:" in missing.err
    done = cli(*generate, "--plugin", BLOCK)
    assert (done.code, done.err) == (0, "")
    (tmp_path / BLOCK.name).write_text(BLOCK.read_text() + "# An edit.\n")
    assert "another version" in cli(*generate, "--plugin", tmp_path / BLOCK.name).err
    for format in ("hf", "gguf"):
        out = tmp_path / format
        refused = cli("export", run / part, "--format", format, "--out", out, "--plugin", BLOCK)
        assert (refused.code, out.exists()) == (2, False)
        assert "block" in refused.err


def test_other_programs_do_not_take_its_folder_for_a_known_model(run):
    assert json.loads((run / "model" / "config.json").read_text())["model_type"] == "treadle"


def test_its_report_needs_no_plugin(cli, run, tmp_path):
    assert cli("report", run, "--out", tmp_path / "page.html").code == 0
    assert "Std of each weight" in (tmp_path / "page.html").read_text()


def test_a_run_that_starts_from_it_keeps_the_block(run, tmp_path):
    values = tiny_recipe(tmp_path, ["train.steps=2"]).to_dict() | {"model": {"from": str(run)}}
    recipe = treadle.Recipe.from_dict(values, ["lora.rank=2"])
    with pytest.raises(treadle.InputError, match=r"needs the plug-in squared_relu\.py"):
        treadle.train(recipe, tmp_path / "next")
    treadle.load_plugin(BLOCK)
    result = treadle.train(recipe, tmp_path / "next")
    assert result.initial_val_loss == pytest.approx(metrics(run, "val_loss")[-1], abs=1e-5)
    assert treadle.load(tmp_path / "next").model.blocks[0].options.power == 3


def test_a_separate_evaluation_has_the_plugin_as_it_was_loaded(tmp_path):
    copy = Path(shutil.copy(BLOCK, tmp_path))
    treadle.load_plugin(copy)
    copy.write_text("an edit that must not reach the evaluation")
    text = write_corpus(tmp_path / "held-out.jsonl", documents=3, seed=1)
    evals = [f"eval.tasks=['loss={text}']", "eval.separate=true"]
    treadle.train(tiny_recipe(tmp_path, [*CHANGED, *evals]), tmp_path / "run")
    wait_until((tmp_path / "run/evals/step-3.json").exists, "the scores", timeout=120)


def test_it_is_never_fused(tmp_path):
    from treadle.kernels.limits import has_plain_layers
    from treadle.parallel.layout import DeviceLayout

    treadle.load_plugin(BLOCK)
    layout = DeviceLayout(1, 1, 1)
    assert has_plain_layers(resolve(tiny_recipe(tmp_path)), layout)
    assert not has_plain_layers(resolve(tiny_recipe(tmp_path, CHANGED)), layout)


@pytest.mark.parametrize("other", ["parallel.tensor=2", "gossip.workers=2"])
def test_what_it_does_not_combine_with_is_refused(tmp_path, other):
    treadle.load_plugin(BLOCK)
    with pytest.raises(treadle.RecipeError, match="does not combine"):
        tiny_recipe(tmp_path, [*CHANGED, other])


@pytest.mark.parametrize(
    "other", ["model.experts={count: 4, active: 2}", "model.norm_placement=after"]
)
def test_the_example_refuses_shapes_whose_layers_it_does_not_know(tmp_path, other):
    treadle.load_plugin(BLOCK)
    with pytest.raises(treadle.InputError, match="is for dense blocks"):
        treadle.train(tiny_recipe(tmp_path, [*CHANGED, other]), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_parameter_outside_the_table_is_refused(tmp_path):
    source = """
    import torch

    @treadle.offer("stray")
    class Stray(treadle.Block):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.extra = torch.nn.Linear(2, 2)
    """
    treadle.load_plugin(write_plugin(tmp_path / "stray.py", source))
    shape = resolve(tiny_recipe(tmp_path, ["model.block.name=stray"])).model.shape()
    with pytest.raises(treadle.InputError, match=r"extra\.bias"):
        Decoder(shape)


def test_a_trained_model_takes_a_block_only_with_the_same_parameters(run, tmp_path):
    source = """
    @treadle.offer("parallel")
    class Parallel(treadle.Block):
        def forward(self, x, *context):
            attended = self.self_attn(self.input_layernorm(x), *context)
            return x + attended + self.mlp(self.post_attention_layernorm(x))
    """
    treadle.load_plugin(write_plugin(tmp_path / "parallel.py", source))
    treadle.load_plugin(BLOCK)
    plain = tiny_recipe(tmp_path, ["train.steps=3"])
    base = treadle.train(plain, tmp_path / "base")

    def starting_from(model, **block):
        model = {"from": str(model), "block": block}
        return treadle.Recipe.from_dict(plain.to_dict() | {"model": model})

    changed = treadle.train(starting_from(tmp_path / "base", name="parallel"), tmp_path / "next")
    assert 0 < abs(changed.initial_val_loss - base.val_loss) < 0.1
    with pytest.raises(treadle.InputError, match="Only treadle runs it"):
        treadle.export(tmp_path / "next", tmp_path / "hf")
    with pytest.raises(treadle.RecipeError, match="other parameters"):
        resolve(starting_from(tmp_path / "base", name="squared_relu"))
    assert resolve(starting_from(run, name="squared_relu")).model.block.power == 3
    assert resolve(starting_from(run, name="squared_relu", power=4)).model.block.power == 4

"""How LoRA holds the weights that it does not train, and checkpoints that leave them out."""

import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from support.campaigns import tiny_campaign
from support.models import our_logits, probe, small_bpe, write_tiny_model
from support.pairs import post_recipe, write_pairs
from support.questions import sums, write_csv
from support.runs import assert_identical, metrics, tensors, train_on_ranks
from support.tiny import tiny_recipe
from treadle.console import short_count
from treadle.errors import InputError
from treadle.formats.find import find_model
from treadle.model.decoder import Decoder
from treadle.model.loss import FusedLoss, Targets
from treadle.planning.memory import checkpoint_bytes
from treadle.recipe.features import Lora
from treadle.transforms import nf4
from treadle.transforms.frozen import frozen_bytes
from treadle.transforms.lora import add_lora

# A row of the feed-forward's output matrix is a block and a half.
SHAPE = {"width": 32, "head_dim": 8, "ffn": 96, "qkv_bias": True}


def lora_recipe(folder, changes=()):
    base = folder / "tiny"
    settings = {"model": {"from": str(base)}, "lora.rank": 2, "train.steps": 4}
    return tiny_recipe(folder, settings | {"checkpoint": {"every": 2, "keep": 3}} | dict(changes))


@pytest.fixture
def folder(tmp_path):
    write_tiny_model(tmp_path / "work/tiny", shape=SHAPE)
    return tmp_path / "work"


def logits(model):
    return our_logits(model, *probe(32))


@pytest.mark.parametrize("seed", range(3))
def test_nf4_is_torchaos_but_for_its_rounded_scales(seed):
    from torchao.quantization import to_nf4

    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
    ours = nf4.unpack(packed := nf4.pack(weight), nf4.level_pairs(), 256)
    theirs = to_nf4(weight).get_original_weight()
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)
    assert (ours - weight).norm() < 0.1 * weight.norm()
    assert packed.numel() * 8 / weight.numel() == 4.25
    assert torch.equal(nf4.pack(ours), packed), "quantizing again must change nothing"
    assert torch.equal(nf4.pack(weight[5:9]), packed[5:9])
    assert not nf4.unpack(nf4.pack(torch.zeros(3, 70)), nf4.level_pairs(), 70).any()


@pytest.mark.parametrize("base", ["fp32", "bf16", "nf4"])
def test_the_bytes_are_those_that_are_planned(folder, base):
    with torch.device("meta"):
        add_lora(model := Decoder(shape := find_model(folder / "tiny").shape), Lora(base=base))
    held = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    assert held == frozen_bytes(shape, base)


@pytest.mark.parametrize("base", ["bf16", "nf4"])
def test_a_narrow_base_trains_as_fp32_does_on_the_rounded_weights(folder, base, capsys):
    rows = {"lora.rows": [32, 97], "lora.filter": "attn"}
    result = treadle.train(lora_recipe(folder, rows | {"lora.base": base}), folder / "run")
    saved = (t.numel() for key, t in tensors(folder / "run").items() if "/weights/" in key)
    trained, log = short_count(sum(saved)), capsys.readouterr().err
    assert re.search(rf"Training {trained} parameters of LoRA, on .* frozen in {base}", log)
    rounded = shutil.copytree(folder / "tiny", folder / "rounded")
    weights = load_file(rounded / "model.safetensors")
    for name, values in weights.items():
        if base == "nf4" and name.endswith("_proj.weight"):
            weights[name] = nf4.unpack(nf4.pack(values), nf4.level_pairs(), values.shape[1])
        elif values.dim() == 2:
            weights[name] = values.bfloat16().float()
    save_file(weights, rounded / "model.safetensors")
    plain = rows | {"model.from": str(rounded), "lora.base": "fp32"}
    treadle.train(lora_recipe(folder, plain), folder / "plain")
    for key in ("loss", "grad_norm"):
        assert metrics(folder / "run", key) == pytest.approx(metrics(folder / "plain", key), 1e-5)
    again = tiny_recipe(folder, {"model": {"from": str(folder / "run")}, "train.steps": 1})
    merged = treadle.train(again, folder / "again").initial_val_loss
    assert merged == pytest.approx(result.val_loss, abs=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.precision": "bf16", "special_tokens": [f"<{n}>" for n in range(70)]},
        {"lora.base": "nf4", "train.recompute_every": 1, "train.final_model": "best"},
    ],
    ids=["grown", "nf4"],
)
def test_a_checkpoint_holds_the_adapter_and_resumes_exactly(folder, changes):
    recipe = lora_recipe(folder, changes | {"eval.every": 2})
    treadle.train(recipe, folder / "whole")
    treadle.train(recipe, folder / "run", stop_at=2)
    treadle.train(recipe, folder / "run")
    assert_identical(folder / "run", folder / "whole")
    saved = tensors(folder / "run")
    assert all(".lora_" in key for key in saved)
    planned = checkpoint_bytes(treadle.Recipe.load(folder / "run/recipe.yaml"))
    assert planned == sum(values.nbytes for values in saved.values() if values.dim())
    assert torch.equal(logits(folder / "run/checkpoints/step-4"), logits(folder / "run/model"))


def test_ranks_split_nf4_weights_and_read_each_others_checkpoints(folder):
    recipe = lora_recipe(folder, {"lora.base": "nf4", "lora.rows": [97]})
    treadle.train(recipe, folder / "alone")
    treadle.train(recipe, folder / "joined", stop_at=2)
    sharded = recipe.with_overrides({"parallel.shard": 2})
    train_on_ranks(2, [(sharded, folder / "spread", None), (sharded, folder / "joined", None)])
    for run in ("spread", "joined"):
        assert metrics(folder / run, "loss") == pytest.approx(
            metrics(folder / "alone", "loss"), 1e-5
        )


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_without_its_base_nothing_reads_or_changes_the_run(folder, cli, fate):
    recipe, run, file = lora_recipe(folder), folder / "run", folder / "tiny/model.safetensors"
    (folder / "recipe.yaml").write_text(recipe.to_yaml())
    treadle.train(recipe, folder / "whole")
    treadle.train(recipe, run, stop_at=2)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    shutil.copytree(folder / "tiny", folder / "moved")
    if fate == "gone":
        shutil.rmtree(folder / "tiny")
    else:
        content = bytearray(file.read_bytes())
        content[-4] ^= 1
        file.write_bytes(content)
    for command in (
        ["train", folder / "recipe.yaml", "--out", run],
        ["generate", run, "The"],
        ["eval", run, f"--task=loss={folder / 'corpus.jsonl'}"],
        *(["export", run, "--format", kind, "--out", folder / "out"] for kind in ("hf", "peft")),
    ):
        refusal = cli(*command)
        assert (refusal.code, "base model" in refusal.err) == (2, True), refusal.err
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for linked in (run, folder / "whole"):
        (linked / "base").symlink_to(folder / "moved")
    assert torch.equal(logits(run), logits(folder / "whole/checkpoints/step-2"))
    for linked in (run, folder / "whole"):
        (linked / "base").unlink()
    treadle.train(recipe.with_overrides({"model.from": str(folder / "moved")}), run)
    assert_identical(run, folder / "whole")
    logits(run / "checkpoints/step-2")  # It names the old place, and the run's recipe the new.
    if fate == "gone":
        assert treadle.train(recipe, folder / "whole").status == "finished"


def test_a_base_that_changes_during_the_run_is_not_merged(folder):
    class Replace(treadle.Hook):
        def on_step(self, report):
            if report.step == 3:
                (folder / "tiny").rename(folder / "kept")
                write_tiny_model(folder / "tiny", shape=SHAPE, dtype="bf16")

    treadle.train(lora_recipe(folder), folder / "whole")
    with pytest.raises(InputError, match="holds other weights"):
        treadle.train(lora_recipe(folder), folder / "run", hooks=[Replace()])
    assert not (folder / "run/model").exists()
    treadle.train(lora_recipe(folder, {"model.from": str(folder / "kept")}), folder / "run")
    assert_identical(folder / "run", folder / "whole")


def test_a_run_and_its_base_move_together(folder):
    treadle.train(lora_recipe(folder), folder / "run", stop_at=2)
    expected = logits(folder / "run")
    assert torch.equal(logits(folder.rename(folder.with_name("elsewhere")) / "run"), expected)


def test_a_run_from_a_checkpoint_outlives_it(folder):
    treadle.train(lora_recipe(folder), folder / "first", stop_at=2)
    recipe = lora_recipe(folder, {"model.from": str(folder / "first"), "lora.base": "nf4"})
    treadle.train(recipe, folder / "whole")
    treadle.train(recipe, folder / "run", stop_at=2)
    shutil.rmtree(folder / "first")
    treadle.train(recipe, folder / "run")
    assert_identical(folder / "run", folder / "whole")


def test_the_adapter_goes_on_with_its_optimizer(folder):
    constant = {"schedule.name": "constant", "lora.base": "nf4"}
    treadle.train(lora_recipe(folder, constant), folder / "first")
    carry = {"optimizer": True, "data": True, "step": True}
    model = {"from": str(folder / "first/checkpoints/step-2"), "carry": carry}
    treadle.train(lora_recipe(folder, constant | {"model": model}), folder / "run")
    assert metrics(folder / "run", "loss") == metrics(folder / "first", "loss")[2:]
    assert torch.equal(logits(folder / "run"), logits(folder / "first"))
    treadle.export(folder / "run", folder / "adapter", format="peft")
    assert find_model(folder / "adapter").files.base.place.folder == folder / "tiny"


def test_a_dry_run_plans_what_finetune_then_does(folder, cli):
    file, run = write_csv(folder / "qa.csv", sums(20)), folder / "run"
    command = ["finetune", folder / "tiny", file, "lora.rank=2", "lora.rows=[97]", "--out", run]
    command += ["logging.samples=0", "logging.report=false"]
    planned = cli(*command, "--dry-run", "--json").json
    assert "memory per device" in cli(*command, "--dry-run").out
    assert not run.exists()
    assert cli(*command, "--json").json["steps"] == planned["steps"]
    weights = (values.numel() for key, values in tensors(run).items() if "/weights/" in key)
    assert sum(weights) == planned["trained_parameters"]


@pytest.mark.parametrize("by_log_probs", [False, True])
def test_the_trained_rows_get_autograds_gradient(by_log_probs):
    torch.manual_seed(0)
    states, ids = torch.randn(1, 9, 8), torch.randint(20, (1, 9))
    head, loss = torch.randn(20, 8, requires_grad=True), FusedLoss()
    rows = loss.trained_rows = ids.unique()[:3]
    targets = Targets.of(ids.numpy())
    ours = -loss.log_probs(states, head, targets) if by_log_probs else loss(states, head, targets)
    plain = torch.nn.functional.cross_entropy(states[0] @ head.T, ids[0], reduction="sum")
    found, expected = (torch.autograd.grad(3 * total, head)[0] for total in (ours.sum(), plain))
    torch.testing.assert_close(found[rows], expected[rows])


def test_a_campaign_extends_and_prunes_runs_that_name_their_base(folder, cli):
    changes = {"model": {"from": str(folder / "tiny")}, "lora.rank": 2}
    campaign = tiny_campaign(folder, changes)
    done = cli("campaign", "run", campaign, "--out", folder / "out")
    assert done.code == 0, done.err
    checkpoints = sorted((folder / "out").rglob("step-20"))
    assert checkpoints
    for checkpoint in checkpoints:
        assert not torch.equal(logits(checkpoint), logits(folder / "tiny"))


def test_dpo_on_nf4_starts_level_with_its_reference(tmp_path):
    base, pairs = (
        write_tiny_model(tmp_path / "tiny", small_bpe()),
        write_pairs(tmp_path / "p.jsonl", 8),
    )
    recipe = post_recipe(base, pairs, {"name": "dpo"}, ["lora.base=nf4", "lora.rows=[32]"])
    treadle.train(recipe, tmp_path / "run")
    assert metrics(tmp_path / "run", "loss")[0] == pytest.approx(math.log(2))

"""The table of docs/combinations.md: each pair is trained, or refused with the page's reason."""

import re
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import treadle
from support.paths import ROOT
from support.questions import sums, write_csv
from support.runs import assert_identical, metrics, tensors, train_on_ranks
from support.tiny import tiny_recipe, write_corpus
from treadle.planning.preflight import preflight
from treadle.run_folder import RunFolder

PAGE = (ROOT / "docs/combinations.md").read_text(encoding="utf-8")
TRAINING = {
    "mask": {"data.document_masking": True},
    "questions": {"data.sources.sums": {"path": "sums.csv", "weight": 1}},
    "from": {"model.from": "./base"},
    "LoRA": {"model.from": "./base", "lora.rank": 3},
    "levels": {"quantize.levels": 17},
    "float8": {"float8.recipe": "rowwise_with_gw_hp"},
    "Muon": {"optimizer.name": "muon", "optimizer.groups.matrices.lr_factor": 0.8},
    "stages": {
        "stages": [{"from_step": 2, "weights": {"text": 3}, "seq_len": 96, "batch_size": 4}]
    },
    "gossip": {"gossip.workers": 2},
    "DiLoCo": {"diloco": {"workers": 2, "every": 4, "fragments": 2, "overlap": 1}},
    # With these norms it is a Qwen3-MoE, whose GGUF files transformers reads.
    "experts": {"model.experts": {"count": 4, "active": 2}, "model.qk_norm": True},
}
LAYOUTS = {
    "replicate": {"parallel.replicate": 2},
    "shard": {"parallel.shard": 2},
    "tensor": {"parallel.tensor": 2},
    "context": {"parallel.context": 2},
    "expert": TRAINING["experts"] | {"parallel.expert": 2},
    "offload": {"parallel.cpu_offload": True},
}
DONE_TO_EVERY_RUN = ["resume", "extend", "HF", "GGUF"]
# Each takes four processes. Together they hold every pair that works.
RUNS = [
    "mask questions from LoRA Muon experts replicate context expert offload stages",
    "mask questions from levels Muon replicate tensor stages",
    "mask questions from Muon gossip stages experts shard expert",
    "mask questions from Muon DiLoCo stages experts shard expert",
    "mask questions from LoRA float8 Muon replicate shard stages",
    "levels float8 shard tensor offload stages",
    "levels float8 tensor context",
    "experts shard context expert",
    "gossip context",
    "DiLoCo context",
]
STEPS, SHORTER = 5, 3


def table():
    rows = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| ")]
    return {
        frozenset((name.strip("*"), column)): cell
        for name, *cells in rows
        if name.startswith("**")
        for column, cell in zip(rows[0], cells, strict=False)
    }


def recipe_with(folder, features, steps=STEPS):
    changes = {
        "model.layers": 1,
        "data.sources.text.weight": 1,
        "data.seq_len": 64,
        "data.validation_fraction": 0.1,
        "train.steps": steps,
        "train.batch_size": 8,
        "train.micro_batch_size": 2,
        "schedule.warmup_steps": 1,
        "checkpoint.keep": STEPS,
    }
    for feature in features:
        changes |= (TRAINING | LAYOUTS)[feature]
    if "experts" in features and "model.from" in changes:
        changes["model.from"] = "./base-with-experts"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return tiny_recipe(folder, changes)


def on_one_process(run):
    return [feature for feature in run.split() if feature in TRAINING]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combinations")
    write_corpus(folder / "corpus.jsonl", documents=60)
    write_csv(folder / "sums.csv", sums(40))
    treadle.train(recipe_with(folder, []), folder / "base")
    treadle.train(recipe_with(folder, ["experts"]), folder / "base-with-experts")
    jobs = []
    for run in RUNS:
        treadle.train(recipe_with(folder, on_one_process(run)), folder / run / "alone")
        whole, shorter = (recipe_with(folder, run.split(), steps) for steps in (STEPS, SHORTER))
        jobs += [
            (whole, folder / run / "whole", None),
            (shorter, folder / run / "shorter", None),
            (whole, folder / run / "extended", SHORTER, folder / run / "shorter"),
            (whole, folder / run / "extended", None),
        ]
    train_on_ranks(4, jobs)
    return folder


def test_the_table_has_every_pair_and_the_runs_have_every_tick():
    every = combinations([*TRAINING, *LAYOUTS, *DONE_TO_EVERY_RUN], 2)
    assert table().keys() == set(map(frozenset, every))
    trained = (pair for run in RUNS for pair in combinations(run.split() + DONE_TO_EVERY_RUN, 2))
    assert {pair for pair, cell in table().items() if cell == "✓"} == set(map(frozenset, trained))


@pytest.mark.parametrize("pair", [" ".join(sorted(p)) for p, c in table().items() if c != "✓"])
def test_a_pair_without_a_tick_is_refused_with_the_pages_reason(tmp_path, pair):
    number = table()[frozenset(pair.split())]
    reason = re.search(rf"^{number}\. (.*)\.$", PAGE, re.MULTILINE)[1]
    with pytest.raises(treadle.RecipeError, match=f"(?i)does not combine with .*: {reason}"):
        recipe_with(tmp_path, pair.split())


@pytest.mark.external
@pytest.mark.parametrize("run", RUNS)
def test_no_feature_is_ignored_beside_the_others(root, tmp_path, run):
    features, losses = on_one_process(run), metrics(root / run / "alone", "loss")
    for left_out in features:
        if left_out == "from" and "LoRA" in features:
            continue
        others = [feature for feature in features if feature != left_out]
        treadle.train(recipe_with(root, others), tmp_path / left_out, stop_at=2)
        assert metrics(tmp_path / left_out, "loss") != pytest.approx(losses[:2], abs=2e-6), left_out


@pytest.mark.external
@pytest.mark.parametrize("run", RUNS)
def test_four_processes_match_one(root, run):
    """Seen in other trainers: float8 with tensor parallelism scales the norms' gradients
    wrongly.
    """
    alone, spread = root / run / "alone", root / run / "whole"
    layout = RunFolder(spread).read_result().hardware["layout"]
    assert layout.pop("workers") == 1 + ("gossip" in run or "DiLoCo" in run)
    assert all((layout[kind] == 2) == (kind in run.split()) for kind in layout)
    of_loss, of_gradients = (1e-3, 0.05) if "float8" in run or "levels" in run else (1e-5, 1e-3)
    assert metrics(spread, "tokens") == metrics(alone, "tokens")
    for key in ("loss", "val_loss"):
        assert metrics(spread, key) == pytest.approx(metrics(alone, key), abs=of_loss), key
    ours, theirs = tensors(alone), tensors(spread)
    errors = {  # Both optimizers' first moments are running means of the gradients.
        key: torch.dist(ours[key], theirs[key]) / ours[key].norm()
        for key in ours
        if "/exp_avg/" in key or "/momentum/" in key
    }
    assert max(errors.values()) < of_gradients, errors


@pytest.mark.external
@pytest.mark.parametrize("run", RUNS)
def test_extending_and_resuming_are_exact(root, run):
    extended, whole = root / run / "extended", root / run / "whole"
    assert RunFolder(extended).checkpoint_steps()[0] == SHORTER  # Its first own step, and its stop.
    assert_identical(extended, whole)
    assert metrics(extended, "loss") == metrics(whole, "loss")


@torch.no_grad()
def held_out_loss(model, recipe):
    """The model is given each document by itself, so it needs no mask."""
    nats = count = 0
    for source in preflight(recipe).corpus.validation.values():
        for row in map(source.row, range(len(source))):
            starts = [] if row.starts is None else row.starts
            pieces = zip(np.split(row.tokens, starts), np.split(row.targets, starts), strict=True)
            for tokens, targets in pieces:
                logits = model(torch.tensor(tokens)[None]).logits[0]
                nats += F.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
                count += (targets >= 0).sum()
    return nats / count


@pytest.mark.external
@pytest.mark.parametrize("run", RUNS)
def test_both_exports_are_the_model_that_was_validated(root, tmp_path, run):
    """Seen in other trainers: the validation loss is that of one rank."""
    from transformers import AutoModelForCausalLM

    trained, recipe = root / run / "extended", recipe_with(root, on_one_process(run))
    val_loss = RunFolder(trained).read_result().val_loss
    folder = treadle.export(trained, tmp_path / "hf").path
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert held_out_loss(model, recipe) == pytest.approx(val_loss, abs=1e-5)

    kind = "auto" if "levels" in run else "f32"
    file = treadle.export(folder, tmp_path / "gguf/model.gguf", format="gguf", type=kind).path
    # transformers does not take these two from a GGUF file.
    unread = {"moe_intermediate_size": 64, "norm_topk_prob": True} if "experts" in run else {}
    model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, **unread)
    assert held_out_loss(model, recipe) == pytest.approx(val_loss, abs=1e-4)

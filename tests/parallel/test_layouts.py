"""Every layout reads the same rows and gives the same result as one process."""

import json
import math
import random

import pytest
import torch

import treadle
from support.runs import assert_identical, metrics, tensors, train_on_ranks
from support.tiny import WORDS, tiny_recipe
from treadle.planning.preflight import preflight

LAYOUTS = {
    "replicas": (2, {"parallel.replicate": 2}),
    "shards": (2, {"parallel.shard": 2}),
    "tensor": (2, {"parallel.tensor": 2}),
    "hybrid": (
        4,
        {"parallel.replicate": 2, "parallel.shard": 2, "parallel.reshard_after_forward": False},
    ),
    "shards x tensor": (4, {"parallel.shard": 2, "parallel.tensor": 2}),
}
# Seven rows divide among no number of ranks, nor into micro-batches of two.
COMMON = {"train.steps": 10, "train.batch_size": 7, "train.micro_batch_size": 2, "eval.every": 5}
COMMON["data.validation_fraction"] = 0.02
QUESTIONS = {
    "data.sources.text.path": "questions.jsonl",
    "data.seq_len": 160,
    "data.validation_fraction": 0.125,
}
JOBS = {
    "adamw": {"model.qkv_bias": True, "model.tie_embeddings": False, "train.z_loss": 1e-3},
    "muon": {
        "optimizer": {"name": "muon", "lr": 3e-3, "groups": {"norms": {"lr_factor": 2}}},
        "model.qk_norm": True,
        "data.document_masking": True,
    },
    "questions": QUESTIONS,
    "levels": {"quantize": {"levels": 17, "fused": True, "scales": 2}, "train.steps": 8},
    "float8": {"float8.recipe": "rowwise", "train.steps": 6},
    "recomputed bf16": {"train.precision": "bf16", "train.recompute_every": 1, "train.steps": 6},
    "one validation row": {"data.validation": "short.txt", "train.steps": 1, "train.batch_size": 1},
}
EXACT = ["adamw", "muon", "questions", "levels", "one validation row"]
CASES = [(job, layout) for job in JOBS for layout in LAYOUTS]
CASES = [
    (job, layout)
    for job, layout in CASES
    if job in EXACT[:3] or layout not in ("replicas", "hybrid")
]
GOSSIP = {
    f"{scheme} {topology}": {"gossip": {"workers": 4, "scheme": scheme, "topology": topology}}
    for scheme in ("awc", "atc")
    for topology in ("complete", "one_peer_ring", "one_peer_exponential")
}
SHARDED = {"parallel.shard": "auto", "parallel.replicate": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All runs of this file, in one launch for each number of ranks."""
    root = tmp_path_factory.mktemp("layouts")
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(112)]
    pairs = [{"question": f"{n} {sentences[n]}", "answer": sentences[-n]} for n in range(56)]
    (root / "questions.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (root / "short.txt").write_text("the cat slept")

    def recipe(*changes):
        merged = {key: value for change in (COMMON, *changes) for key, value in change.items()}
        files = {k: str(root / v) for k, v in merged.items() if str(v).endswith((".jsonl", ".txt"))}
        return tiny_recipe(root, merged | files)

    def gossip(name):
        return recipe(GOSSIP[name], {"train.batch_size": 8, "train.steps": 8})

    held_out = preflight(recipe()).corpus.validation["text"]
    assert math.gcd(len(held_out), 2 * 3) == 1 < len(held_out) // 4  # Unequal shares, of several.
    for name, job in JOBS.items():
        treadle.train(recipe(job, {"train.micro_batch_size": 7}), root / name)
    for name in GOSSIP:
        treadle.train(gossip(name), root / name)
    lora = {"model.from": str(root / "muon"), "lora.rank": 3, "train.steps": 6}
    treadle.train(recipe(lora), root / "lora")
    moving = gossip("atc one_peer_exponential")
    treadle.train(moving, root / "moved workers", stop_at=2)

    launches = {4: [], 2: [], 3: []}
    for job, layout in CASES:
        count, settings = LAYOUTS[layout]
        launches[count].append((recipe(JOBS[job], settings), root / f"{job}, {layout}", None))
    for count in (4, 2):
        launches[count] += [(gossip(name), root / f"{name}, {count}", None) for name in GOSSIP]
    launches[4].append((moving, root / "moved workers", 4))
    launches[2].append((moving, root / "moved workers", 7))  # The decay has begun.
    for job in ("adamw", "muon"):
        launches[4].append(
            (recipe(JOBS[job], LAYOUTS["shards x tensor"][1]), root / f"{job} moved", 3)
        )
        launches[2].append((recipe(JOBS[job], SHARDED), root / f"{job} moved", 5))
        launches[3].append((recipe(JOBS[job], SHARDED), root / f"{job} moved", 7))
    launches[3].append((recipe(lora, SHARDED), root / "lora, shards", None))
    offloaded = recipe(JOBS["muon"], SHARDED, {"parallel.cpu_offload": True})
    launches[2].append((offloaded, root / "muon, offloaded", None))
    for job in ("levels", "float8"):
        sharded = recipe(JOBS[job], LAYOUTS["shards"][1])
        launches[2] += [(sharded, root / f"{job} resumed", stop_at) for stop_at in (3, None)]
    for count, jobs in launches.items():
        train_on_ranks(count, jobs)

    treadle.train(moving, root / "moved workers")
    for job in ("adamw", "muon"):
        treadle.train(recipe(JOBS[job]), root / f"{job} moved")
    return root


def assert_same_losses(run, other, tolerance=2e-5):
    assert metrics(run, "tokens") == metrics(other, "tokens")
    for key in ("loss", "val_loss", "val_bits_per_byte", "grad_norm"):
        assert metrics(run, key), key
        assert metrics(run, key) == pytest.approx(metrics(other, key), abs=tolerance), key


@pytest.mark.parametrize(("job", "layout"), CASES)
def test_a_layout_matches_one_process(runs, job, layout):
    """Seen in other trainers: ranks with unequal shares of the validation data hang; the
    validation loss is that of one rank; validation rows that do not divide among the ranks are
    counted twice; float8 crashes on sizes that are no multiple of 16.
    """
    assert_same_losses(runs / job, runs / f"{job}, {layout}", 2e-5 if job in EXACT else 0.02)


@pytest.mark.parametrize(("job", "layout"), [case for case in CASES if case[0] != "levels"])
def test_every_gradient_matches_one_process(runs, job, layout):
    """Adam's first moment is a running mean of the gradients, those of the norms included.

    Seen in other trainers: tensor-parallel ranks disagree on the norms' gradients; float8 with
    tensor parallelism scales the norms' gradients wrongly.
    """
    alone, spread = tensors(runs / job), tensors(runs / f"{job}, {layout}")
    assert alone.keys() == spread.keys()
    for key in (key for key in alone if "/exp_avg/" in key and "k_proj.bias" not in key):
        error = torch.dist(alone[key], spread[key]) / alone[key].norm()
        assert error < (1e-3 if job in EXACT else 0.15), key


@pytest.mark.parametrize("job", ["adamw", "muon"])
def test_a_run_moves_from_four_ranks_to_two_to_three_to_one(runs, job):
    """Seen in other trainers: resuming on more ranks crashes, and on fewer loses the place in
    the data.
    """
    assert_same_losses(runs / job, runs / f"{job} moved")


@pytest.mark.parametrize(
    ("alone", "spread"), [("lora", "lora, shards"), ("muon", "muon, offloaded")]
)
def test_lora_and_offloading_match_one_process(runs, alone, spread):
    assert_same_losses(runs / alone, runs / spread)


@pytest.mark.parametrize("job", ["levels", "float8"])
def test_sharded_low_bit_runs_resume_exactly(runs, job):
    """Seen in other trainers: damaged tensors are loaded without a word."""
    assert_identical(runs / f"{job}, shards", runs / f"{job} resumed")


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", GOSSIP)
def test_spread_workers_match_packed_ones(runs, name, count):
    assert_same_losses(runs / name, runs / f"{name}, {count}")
    distances = metrics(runs / name, "worker_distance")
    assert metrics(runs / f"{name}, {count}", "worker_distance") == pytest.approx(
        distances, abs=1e-4
    )


def test_workers_resume_under_another_placement(runs):
    """Seen in other trainers: a worker that joins during the decay has an old rate."""
    whole, moved = runs / "atc one_peer_exponential", runs / "moved workers"
    assert_same_losses(whole, moved)
    assert metrics(moved, "lr") == metrics(whole, "lr")
    distances = metrics(whole, "worker_distance")
    assert metrics(moved, "worker_distance") == pytest.approx(distances, abs=1e-4)


def test_checkpoints_hold_nothing_pickled(runs):
    files = [path for path in (runs / "adamw, hybrid/checkpoints").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} <= {".safetensors", ".json", ".yaml"}
    assert sum(path.suffix == ".safetensors" for path in files) == 2 * 4  # Each rank has a share.

"""Watching real runs, with the trackers' own readers."""

import json
import shutil
import struct
import sys

import pytest

from support.evals import hellaswag_rows, write_rows
from support.imports import offline_wandb
from support.runs import train_on_ranks
from support.tiny import tiny_recipe
from treadle.errors import InputError
from treadle.run_folder import RunFolder
from treadle.training.hooks import trackers
from treadle.training.run import train


def stopped_and_resumed(tmp_path, overrides):
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(2))
    benchmarks = {"eval.every": 4, "eval.tasks": [f"hellaswag={swag}"], "logging.every": 2}
    recipe = tiny_recipe(tmp_path, benchmarks | overrides)
    run = RunFolder(tmp_path / "run")
    assert train(recipe, run.path, stop_at=6).status == "stopped"
    assert train(recipe, run.path).status == "finished"
    return run


def curve(records, key):
    return {record["step"]: record[key] for record in records if key in record}


KEYS = ("loss", "lr", "grad_norm", "tokens_per_second", "val_loss", "eval/hellaswag/acc_norm")


def test_tensorboard_sees_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = stopped_and_resumed(tmp_path, {"logging.tensorboard": True})
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for key in KEYS:
        expected = curve(run.read_metrics(), key)
        assert [event.step for event in events.Scalars(key)] == list(expected)
        assert {e.step: e.value for e in events.Scalars(key)} == pytest.approx(expected)


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB that hold pieces of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def wandb_histories(run):
    """What each W&B run was sent, by its id, project, group, entity and name."""
    histories = {}
    for path in sorted(run.path.glob("wandb/offline-run-*/*.wandb")):
        records = list(wandb_records(path))
        start = next(record.run for record in records if record.HasField("run"))
        key = (start.run_id, start.project, start.run_group, start.entity, start.display_name)
        histories.setdefault(key, []).extend(
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
            for r in records
            if r.HasField("history")
        )
    return histories


@pytest.mark.external
def test_weights_and_biases_sees_the_metrics_offline(tmp_path, monkeypatch):
    options = {"mode": "offline", "project": "loom", "group": "weft", "entity": "mill"}
    with offline_wandb(monkeypatch, tmp_path):
        run = stopped_and_resumed(tmp_path, {"logging.wandb": options})
    [(identity, history)] = wandb_histories(run).items()
    assert identity[1:] == ("loom", "weft", "mill", "run")
    for key in KEYS:
        assert len(curve(history, key)) >= 3
        assert curve(history, key) == pytest.approx(curve(run.read_metrics(), key))


@pytest.mark.external
@pytest.mark.parametrize(("steps", "wandb_runs"), [(20, 1), (30, 2)], ids=["crash", "extension"])
def test_weights_and_biases_has_repeated_steps_once(tmp_path, monkeypatch, steps, wandb_runs):
    keys = {"logging.wandb": {"mode": "offline"}, "checkpoint.keep_at": [4], "train.steps": 20}
    recipe, run = tiny_recipe(tmp_path, keys), RunFolder(tmp_path / "run")
    with offline_wandb(monkeypatch, tmp_path):
        train(recipe, run.path, stop_at=8 if steps == 20 else None)
        if steps == 20:
            shutil.rmtree(run.checkpoint(8))
        train(recipe.with_overrides({"train.steps": steps}), run.path)
    histories = {key[0]: history for key, history in wandb_histories(run).items()}
    assert len(histories) == wandb_runs
    history = histories[(run.path / "wandb" / "run-id").read_text()]
    for key in ("loss", "lr"):
        sent = [(line["step"], line[key]) for line in history if key in line]
        assert sent == list(curve(run.read_metrics(), key).items())
        assert len(sent) == steps


@pytest.mark.parametrize("method", ["__init__", "write", "close"])
def test_a_failing_sink_only_warns_once(tmp_path, monkeypatch, capsys, method):
    def fail(*_):
        raise ConnectionError("the line is dead")

    for name in ("__init__", "write", "close"):
        monkeypatch.setattr(trackers.WandbSink, name, fail if name == method else lambda *_: None)
    recipe = tiny_recipe(tmp_path, {"logging.wandb": {"mode": "offline"}, "train.steps": 4})
    assert train(recipe, tmp_path / "run").status == "finished"
    assert capsys.readouterr().err.count("the line is dead") == 1


def test_a_tracker_that_is_not_installed_is_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"logging\.wandb needs .* pip install wandb"):
        train(tiny_recipe(tmp_path, {"logging.wandb": {}}), tmp_path / "run")


def test_watching_leaves_the_weights_alone_and_fills_the_report(tmp_path):
    watched = {
        "logging.probe_every": 4,
        "logging.profile": {"wait": 2, "memory": True, "shapes": True, "flops": True},
        "logging.gc_every": 12,
        "logging.peak_tflops": 0.001,
        "logging.report": True,
    }
    plain, run = RunFolder(tmp_path / "plain"), RunFolder(tmp_path / "watched")
    train(tiny_recipe(tmp_path), plain.path)
    train(tiny_recipe(tmp_path, watched), run.path)
    weights = [(folder.model / "model.safetensors").read_bytes() for folder in (plain, run)]
    assert weights[0] == weights[1]
    layers = json.loads((run.path / "probe/step-8.json").read_text())["modules"]
    for kind in ("input", "output", "output_gradient", "weight", "gradient"):
        assert layers["model.layers.0.self_attn.q_proj"][kind]["std"] > 0
    assert (run.path / "profile/step-6-rank-0.json").exists()
    last = run.read_metrics()[-1]
    # PaLM's count: 6 for each multiplied weight, and 12 x layers x width x length for attention.
    flops = 6 * (2 * 9280 + 320 * 32) + 12 * 2 * 32 * 32
    assert last["mfu"] == pytest.approx(last["tokens_per_second"] * flops / 1e9, rel=0.01)
    assert "each gradient at step 12" in run.report.read_text()


@pytest.mark.external
def test_the_probe_and_the_benchmarks_work_on_several_ranks(tmp_path):
    swag = write_rows(tmp_path / "swag.jsonl", hellaswag_rows(2))
    shared = {"train.steps": 2, "logging.probe_every": 2, "eval.tasks": [f"hellaswag={swag}"]}
    layouts = {
        "shard": {"parallel.shard": 2, "train.recompute_every": 1},
        "tensor": {"parallel.tensor": 2},
    }
    train(tiny_recipe(tmp_path, shared), tmp_path / "alone")
    jobs = [
        (tiny_recipe(tmp_path, shared | o), tmp_path / name, None) for name, o in layouts.items()
    ]
    train_on_ranks(2, jobs)

    def read(name, kind):
        return json.loads((tmp_path / name / kind / "step-2.json").read_text())

    expected = read("alone", "probe")["modules"]
    # Shards are gathered. A tensor-parallel rank describes its own slice, which is a fair sample.
    for name, tolerance in (("shard", 1e-4), ("tensor", 0.1)):
        assert read(name, "evals") == read("alone", "evals")
        found = read(name, "probe")["modules"]
        assert {k: set(v) for k, v in found.items()} == {k: set(v) for k, v in expected.items()}
        for module, tensors in expected.items():
            spread = pytest.approx(tensors["weight"]["std"], rel=tolerance, abs=1e-5)
            assert found[module]["weight"]["std"] == spread


def test_the_report_draws_the_newest_probe(tmp_path):
    recipe = tiny_recipe(tmp_path, {"logging.probe_every": 4, "logging.report": True})
    train(recipe, tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "Std of each gradient at step 12" in page
    assert "down_proj" in page

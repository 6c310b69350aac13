import gc
import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from support.evals import SHAPE, run_info, step_report
from treadle.model.build import build_model
from treadle.model.init import RandomWeights
from treadle.recipe.model import Init
from treadle.training.hooks.pace import GarbageHook, SlownessHook
from treadle.training.hooks.probe import probe, statistics
from treadle.training.hooks.profiler import ProfilerHook
from treadle.training.hooks.utilisation import known_peak_flops, peak_flops


def test_a_step_is_slow_against_the_usual_one_and_compiling_is_not(tmp_path, capsys):
    hook = SlownessHook(run_info(tmp_path))
    for step, seconds in enumerate([60, 20, 1, 1, 1, 1, 4, 30], 1):
        hook.on_step(step_report(step, seconds))
    assert capsys.readouterr().err == "warning: slow step: step 8 took 30 s, over 8 s\n"


def test_stated_limits_apply_on_every_rank_and_do_not_flood(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    limits = ["logging.slow_step=2s", "logging.slow_data=1s"]
    hook = SlownessHook(run_info(tmp_path, limits, rank=3, world_size=4))
    for step in range(1, 101):
        hook.on_step(step_report(step, seconds=3, data_seconds=1.5 if step == 7 else 0))
    err = capsys.readouterr().err
    assert err.count("slow step on rank 3") == 7
    assert "slow data on rank 3: step 7 waited 1.5 s" in err


def test_garbage_is_collected_only_on_schedule(tmp_path, monkeypatch):
    full = []
    monkeypatch.setattr(gc, "collect", lambda generation=2: generation == 2 and full.append(step))
    hook = GarbageHook(every=4)
    hook.on_start(run_info(tmp_path))
    was_enabled = gc.isenabled()
    for step in range(1, 10):
        hook.on_step(step_report(step))
    hook.on_end(None)
    assert (was_enabled, full, gc.isenabled()) == (False, [4, 8], True)


@pytest.mark.parametrize(("start_step", "traces"), [(0, {4: 2, 8: 2}), (5, {8: 2}), (7, {8: 1})])
def test_the_profiler_records_the_scheduled_steps_of_the_run(tmp_path, start_step, traces):
    schedule = {"logging.profile": {"wait": 1, "warmup": 1, "active": 2, "repeat": 2}}
    run = run_info(tmp_path, schedule, start_step=start_step)
    hook = ProfilerHook(run, run.recipe.logging.profile)
    hook.on_start(run)
    for step in range(start_step + 1, 13):
        torch.mm(torch.ones(2, 2), torch.ones(2, 2))
        hook.on_step(step_report(step, is_last=step == 12))
    hook.on_end(None)
    found = {}
    for path in (run.folder.path / "profile").glob("step-*-rank-0.json"):
        events = json.loads(path.read_text())["traceEvents"]
        found[int(path.name.split("-")[1])] = sum(e.get("name") == "aten::mm" for e in events)
        assert "aten::mm" in path.with_suffix(".txt").read_text()
    assert found == traces


def test_statistics_are_those_of_a_known_distribution():
    values = torch.from_numpy(np.random.default_rng(0).exponential(size=(1000, 1000)))
    found = statistics(values)
    expected = {"mean": 1, "std": 1, "skew": 2, "kurtosis": 9, "p50": np.log(2), "p99": np.log(100)}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.03)
    assert (found["min"], found["max"]) == pytest.approx(tuple(map(float, values.aminmax())))


def test_the_probe_sees_every_layer_and_leaves_no_hook_behind():
    model = build_model(SHAPE, RandomWeights(SHAPE, Init(), 0)).requires_grad_()
    tokens = torch.arange(16).view(2, 8)

    @contextmanager
    def rerun():
        model.logits(model.hidden(tokens)).square().sum().backward()
        yield

    found = probe(model, rerun)
    assert {f"{name}.weight" for name in found} == set(SHAPE.tensors())
    layer = found["model.layers.1.mlp.up_proj"]
    assert set(layer) == {"input", "output", "output_gradient", "weight", "gradient"}
    assert layer["weight"]["std"] == pytest.approx(0.02, rel=0.1)
    assert layer["input"]["std"] == pytest.approx(1, rel=0.1)
    assert layer["gradient"]["max"] == model.blocks[1].mlp.up_proj.weight.grad.max()
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA GH200 120GB", 989e12),
        ("NVIDIA A100-SXM4-40GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_peak_rates_are_known_by_the_cards_name(name, flops):
    assert known_peak_flops(name) == flops


def test_a_cpu_has_a_peak_only_when_the_recipe_states_one(tmp_path):
    assert peak_flops(run_info(tmp_path)) is None
    assert peak_flops(run_info(tmp_path, ["logging.peak_tflops=0.5"])) == 0.5e12

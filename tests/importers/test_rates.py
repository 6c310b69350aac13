"""The rate of every update, against each trainer's own formula or code."""

import json
import math

import numpy as np
import pytest

from support.imports import LINGUA, OLMO, TRAINING_ARGUMENTS, imported, original, rates
from treadle.importers.detect import read_recipe
from treadle.mixture.definition import Search


def same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-18)


def half_wave(progress):
    return (1 + np.cos(np.pi * progress)) / 2


def test_continued_pretraining():
    recipe = read_recipe(original("continued"))
    t = np.arange(10**6)
    found = rates(recipe)
    same(
        found, 1.5e-4 * np.where(t < 2000, t / 2000, 0.01 + 0.99 * half_wave((t - 2000) / 998_000))
    )
    checks = {0: 0, 1000: 7.5e-5, 2000: 1.5e-4, 500_000: 7.598373e-5, 999_999: 1.5e-6}
    assert {t: found[t] for t in checks} == pytest.approx(checks, rel=1e-6)


def test_low_bit_pretraining():
    found = rates(read_recipe(original("low-bit")))
    s = np.arange(1, 150_001)
    same(found, 2.8e-4 * (0.1 + 0.9 * np.where(s < 375, s / 375, half_wave((s - 375) / 149_625))))
    checks = {1: 2.8672e-5, 375: 2.8e-4, 75_000: 1.5449604e-4, 150_000: 2.8e-5}
    assert {s: found[s - 1] for s in checks} == pytest.approx(checks, rel=1e-7)


def transformers_rates(name, peak, warmup, steps, options=None):
    import torch
    from transformers.optimization import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=peak)
    scheduler = get_scheduler(name, optimizer, warmup, steps, options)
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def test_fine_tuning():
    found = rates(read_recipe(original("qa")))
    same(found, transformers_rates("cosine", 2e-5, 100, 1000))
    assert [found[t] for t in (0, 50, 100, 550)] == pytest.approx([0, 1e-5, 2e-5, 1e-5])


def test_search(cli, tmp_path):
    cli("import", original("search"), "--out", tmp_path)
    found = rates(Search.load(tmp_path / "search.yaml").proxy_recipe())
    samples, end = 304 * np.arange(6500), 304 * 6500
    warmup = 0.01 * end
    decayed = 7.5e-5 + 6.75e-4 * half_wave((samples - warmup) / (end - warmup))
    same(found, np.where(samples <= warmup, 7.5e-4 * samples / warmup, decayed))
    checks = {1: 1.153846e-5, 65: 7.5e-4, 3250: 4.178548e-4, 6499: 7.5e-5}
    assert {done: found[done] for done in checks} == pytest.approx(checks, rel=1e-6)


def test_campaigns(cli, tmp_path):
    from treadle.campaign.grid.definition import Campaign
    from treadle.planning.resolve import count_steps

    cli("import", original("campaign"), "--out", tmp_path)
    for name, recorded in json.loads(original("campaign").read_text())["campaigns"].items():
        campaign = Campaign.load(tmp_path / f"{name}.yaml")
        for horizon in recorded["definition"]["horizons"]:
            length = {"train.tokens_per_parameter": horizon["horizon"], "optimizer.lr": 1.0}
            recipe = campaign.base_recipe(length)
            steps = count_steps(recipe)
            assert steps == horizon["steps"]
            found = rates(recipe.with_overrides({"train.steps": steps}))
            t, start = np.arange(1, steps + 1), 0.9 * steps
            decay = np.sqrt(np.maximum(0, t - start) / (steps - start))
            np.testing.assert_allclose(found, np.minimum(t / 312, 1 - decay), atol=1e-9)
            if steps == 3113:
                checks = [found[t - 1] for t in (2801, 2802, 3000, 3112)]
                assert checks == pytest.approx([1, 0.968956, 0.201873, 0.001607], abs=5e-7)


@pytest.mark.parametrize(
    ("options", "after_warmup"),
    [
        ({"scheduler": "linear"}, lambda t, s: 1 - 0.95 * s),
        ({"scheduler": "inv_sqrt", "exp_factor": 2}, lambda t, s: max((20 / t) ** 2, 0.05)),
        (
            {"cosine_theta": 0.7, "cycle_length": 1.5},
            lambda t, s: 0.05 + 0.95 * half_wave(s**0.7 / 1.5),
        ),
        (  # 0.123 of 200 steps is cut to 24.
            {"scheduler": "wsd", "decay_fraction": 0.123},
            lambda t, s: 1 / (1 + 19 * max(0, t - 176) / 24),
        ),
    ],
)
def test_linguas_schedulers(tmp_path, options, after_warmup):
    found = rates(imported(tmp_path, LINGUA, {f"optim.{k}": v for k, v in options.items()}))
    parts = [t / 20 if t < 20 else after_warmup(t, (t - 20) / 180) for t in range(200)]
    same(found, 0.002 * np.array(parts))


def test_constant_schedules_have_no_warmup(tmp_path):
    assert rates(imported(tmp_path, LINGUA, {"optim.scheduler": "constant"})) == [0.002] * 200
    assert rates(imported(tmp_path, OLMO, {"scheduler.name": "constant"})) == [0.001] * 100


def test_a_constant_schedule_is_given_no_length(tmp_path):
    changes = {"optim.scheduler": "constant", "optim.n_steps": 500}
    assert imported(tmp_path, LINGUA, changes).schedule.steps is None


@pytest.mark.parametrize(
    ("changes", "start", "after_warmup"),
    [
        ({"scheduler.name": "linear_with_warmup"}, 0.1, lambda s: 1 - 0.8 * (s - 10) / 90),
        ({"scheduler.name": "inverse_sqrt_with_warmup"}, 0.1, lambda s: math.sqrt(10 / s)),
        ({"scheduler.name": "constant_with_warmup", "scheduler.warmup_min_lr": 0}, 0, lambda s: 1),
        ({"scheduler.t_max": 60}, 0.1, lambda s: 0.2 + 0.8 * half_wave(min(s - 10, 50) / 50)),
        (
            {"scheduler.units": "tokens", "scheduler.t_warmup": 2560, "max_duration": "2.56e4T"},
            0.1,
            lambda s: 0.2 + 0.8 * half_wave((s - 10) / 90),
        ),
        (
            {"max_duration": 400, "stop_at": 100},
            0.1,
            lambda s: 0.2 + 0.8 * half_wave((s - 10) / 390),
        ),
    ],
)
def test_olmos_schedulers(tmp_path, changes, start, after_warmup):
    parts = [start + (1 - start) * s / 10 if s < 10 else after_warmup(s) for s in range(1, 101)]
    same(rates(imported(tmp_path, OLMO, changes)), 0.001 * np.array(parts))


@pytest.mark.parametrize(
    ("name", "warmup", "warmup_steps", "options"),
    [
        ("linear", {}, 0, None),
        ("linear", {"warmup_ratio": 0.13}, 7, None),
        ("cosine", {"warmup_steps": 0.05}, 3, None),
        ("cosine", {"warmup_steps": 4, "warmup_ratio": 0.5}, 4, None),
        ("cosine", {"warmup_steps": 5}, 5, {"num_cycles": 0.3}),
        ("cosine", {}, 0, {"num_cycles": 1.5}),
        ("constant", {"warmup_steps": 5}, 5, None),
        ("constant_with_warmup", {"warmup_steps": 5}, 5, None),
        ("inverse_sqrt", {"warmup_steps": 5}, 5, None),
        ("cosine_with_min_lr", {"warmup_steps": 5}, 5, {"min_lr": 1e-5}),
        ("cosine_with_min_lr", {}, 0, {"min_lr_rate": 0.2, "num_cycles": 0.4}),
    ],
)
def test_transformers_schedulers(tmp_path, name, warmup, warmup_steps, options):
    changes = warmup | {"lr_scheduler_type": name, "lr_scheduler_kwargs": options}
    found = rates(imported(tmp_path, TRAINING_ARGUMENTS, changes))
    same(found, transformers_rates(name, 3e-4, warmup_steps, 50, options))

"""`treadle ladder run`, on models that train in a fraction of a second."""

import json
import math
import shutil
from itertools import pairwise

import pytest

import treadle
from support.campaigns import write_campaign
from support.tiny import tiny_recipe
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.sizes import training_flops
from treadle.campaign.trials.folder import CampaignFolder
from treadle.cli.main import main
from treadle.ladder.definition import Ladder
from treadle.ladder.design import Design
from treadle.ladder.law import Law
from treadle.ladder.outcome import Outcome
from treadle.ladder.report import write_ladder_report
from treadle.ladder.training import warmup_horizon
from treadle.planning.resolve import count_steps, resolve

pytestmark = pytest.mark.xdist_group("ladder")

KNOWN = Law(E=1.7, A=400, B=1500, alpha=0.33, beta=0.36)
LARGE = {"width": 2048, "layers": 24, "heads": 16, "kv_heads": 4, "ffn": 5632}


def write_ladder(folder, overrides=(), **keys):
    (folder / "base.yaml").write_text(tiny_recipe(folder, overrides).to_yaml())
    values = {"recipe": "base.yaml", "jobs": 1, "disk": {"reserve_gib": 0}}
    return write_campaign(folder / "ladder.yaml", **values | keys)


def tiny_ladder(folder, **keys):
    sizes = {"widths": [16, 24, 32, 40], "horizons": [0.12, 0.2], "depth_exponent": 0}
    return write_ladder(folder, **sizes | {"target": {"width": 64, "tokens": 15_000}} | keys)


def large_design(folder, overrides=(), **keys):
    own = {"model": LARGE, "train.batch_size": 4096, "train.tokens_per_parameter": 20}
    file = write_ladder(folder, own | dict(overrides), **keys)
    return Design(Ladder.load(file), file)


def invented_outcome(design, penalty=lambda parameters, factor: 0):
    """As if the runs had followed a known law."""
    progress = [Progress(rung.plan.space) for rung in design.rungs]
    for rung, own in zip(design.rungs, progress, strict=True):
        for point in own.space.points():
            parameters, tokens = rung.shape.parameters, own.space.tokens(point)
            loss = KNOWN.loss(parameters, tokens)
            own.add(point, loss + penalty(parameters, rung.lr_factors[point.setting]), 0, set())
    return Outcome(design, progress)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    assert main(["ladder", "run", str(tiny_ladder(folder)), "--out", str(folder / "out")]) == 0
    return folder


def test_a_longer_horizon_continues_and_equals_a_fresh_run(finished, tmp_path):
    folder = CampaignFolder.open(finished / "out")
    receipts = folder.read_receipts().values()
    continued = [receipt for receipt in receipts if receipt.parent]
    assert (len(receipts), len(continued)) == (8, 4)
    assert all(receipt.tokens_trained < receipt.tokens for receipt in continued)
    recipe = treadle.Recipe.load(folder.run(continued[0].name).recipe)
    assert treadle.train(recipe, tmp_path / "fresh").val_loss == continued[0].val_loss


def test_the_outputs_agree_and_the_target_trains(finished, cli, tmp_path):
    out = finished / "out"
    summary = json.loads((out / "forecast.json").read_text())
    forecast = summary["forecast"]
    assert {run["parameters"] for run in summary["self_test"]["runs"]} == {
        summary["rungs"][-1]["parameters"]
    }
    (tmp_path / "big.csv").write_text(f"parameters,tokens\n{forecast['parameters']},15000\n")
    again = cli("ladder", "fit", out / "runs.csv", "--predict", tmp_path / "big.csv", "--json").json
    assert again["predictions"] == [forecast["loss"]]
    assert again["intervals"] == [[forecast["low"], forecast["high"]]]
    for name in ("target.yaml", "report.html"):
        assert f"{forecast['loss']:.4f}" in (out / name).read_text()
    recipe = treadle.Recipe.load(out / "target.yaml")
    assert recipe.model.shape().parameters == forecast["parameters"]
    assert treadle.train(recipe, tmp_path / "target").steps == summary["target"]["steps"]


def test_repeating_trains_nothing_and_a_further_horizon_only_itself(finished, cli, tmp_path):
    command = ("ladder", "run", finished / "ladder.yaml", "--out", tmp_path / "out")
    shutil.copytree(finished / "out", tmp_path / "out", symlinks=True)
    again = cli(*command, "tolerance=1e-9")
    assert "nothing was trained" in again.err
    assert "Self-test FAILED" in again.out
    assert "failed its self-test" in (tmp_path / "out/target.yaml").read_text()
    assert len(cli(*command, "horizons=[0.12,0.2,0.25]", "--json").json["rungs"]) == 12
    audit = cli("campaign", "audit", tmp_path / "out", "--json").json
    assert (audit["runs"], audit["continuations"], audit["passed"]) == (12, 8, True)
    assert warmup_horizon(CampaignFolder(tmp_path / "out")) == 0.12


def test_another_recipe_or_other_data_is_refused(finished, cli, tmp_path):
    command = ("ladder", "run", finished / "ladder.yaml", "--out", finished / "out")
    changed = cli(*command, "optimizer.beta2=0.9")
    assert (changed.code, "made with optimizer.beta2=" in changed.err) == (2, True)
    lines = (finished / "corpus.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "less.jsonl").write_text("".join(lines[1:]))
    changed = cli(*command, f"data.sources.text.path={tmp_path / 'less.jsonl'}")
    assert (changed.code, "The data has changed" in changed.err) == (2, True)


def test_rungs_keep_the_recipes_proportions_within_the_reach(tmp_path):
    design = large_design(tmp_path, {"parallel.tensor": 4, "schedule.warmup_steps": 2000})
    assert (design.target.width, design.horizons) == (2048, [5, 10, 20])
    top = design.rungs[-1]
    assert 20 <= design.target.flops / (top.flops_per_token * top.longest_tokens) < 60
    sizes = [rung.shape.parameters for rung in design.rungs]
    assert all(1.4 < b / a < 2.8 for a, b in pairwise(sizes))
    for rung in design.rungs:
        shape, recipe = rung.shape, rung.plan.recipes[0]
        assert shape.heads * shape.head_dim == shape.width
        assert shape.layers == round(24 * (shape.width / 2048) ** 0.75)
        assert shape.ffn / shape.width == pytest.approx(2.75, rel=64 / 2048)
        growth = shape.parameters / design.target.parameters
        assert recipe.train.batch_size == round(4096 * growth**0.383)
        assert recipe.schedule.warmup_steps <= rung.plan.space.cells[0][0].steps / 10 + 1
        assert recipe.parallel.tensor == 1
    target = invented_outcome(design).resolved
    assert (target.parallel.tensor, target.schedule.warmup_steps) == (4, 2000)
    assert (target.model.shape(), target.optimizer.lr) == (design.base.shape, 3e-3)


def test_no_width_loses_its_key_and_value_heads(tmp_path):
    family = large_design(tmp_path).family
    for width in [*(w for w in family.widths if 512 <= w <= 8192), 29 * 128]:
        shape = family.shape(width)
        assert 4 / 1.5 <= shape.heads / shape.kv_heads <= 4 * 1.5
        assert shape.heads * shape.head_dim == pytest.approx(width, rel=0.01)


def test_a_budget_counts_the_longer_rows_of_a_stage(tmp_path):
    stages = {"stages": [{"from": 0.5, "seq_len": 8192, "batch_size": 16}]}
    design = large_design(tmp_path, stages, target={"flops": 1e21, "width": 2048})
    recipe = resolve(design.target_recipe(design.target, 1))
    assert training_flops(recipe, count_steps(recipe), 0) == pytest.approx(1e21, rel=1e-3)


def run_names(folder, earlier_warmup=None, **keys):
    sizes = {"widths": [8, 16, 24, 32], "horizons": [1, 4], "target": {"width": 64, "tokens": "1B"}}
    file = write_ladder(folder, {"schedule.warmup_steps": None}, **sizes | keys)
    rungs = Design(Ladder.load(file), file, earlier_warmup).rungs
    return {rung.name(point) for rung in rungs for point in rung.plan.space.points()}


@pytest.mark.parametrize(
    ("keys", "reused"),
    [({"lr_factors": [1, 2]}, 8), ({"horizons": [2, 4]}, 4), ({"horizons": [0.25, 4]}, 0)],
)
def test_finished_runs_are_reused_unless_their_warmup_is_far_too_long(tmp_path, keys, reused):
    assert len(run_names(tmp_path) & run_names(tmp_path, 1, **keys)) == reused


def test_a_stated_rate_keeps_its_ratio_to_the_default(tmp_path):
    family = large_design(tmp_path).family

    def ratio(width):
        recipe = family.recipe(width)
        usual = resolve(recipe.with_overrides({"optimizer.lr": None})).optimizer.lr
        return recipe.optimizer.lr / usual

    assert ratio(256) == pytest.approx(ratio(2048), rel=1e-4)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({"parameters": "7B"}, {"parameters": 7e9, "tokens": 1.4e11}),
        ({"width": 4096, "tokens": "1T"}, {"width": 4096, "tokens": 1e12}),
        ({"flops": 1e22, "parameters": "3B"}, {"flops": 1e22, "parameters": 3e9}),
        ({"flops": 1e22, "tokens": "300B"}, {"flops": 1e22, "tokens": 3e11}),
        ({"flops": 1.2e22, "tokens_per_parameter": 20}, {"parameters": 1e10}),
    ],
)
def test_a_target_is_met(tmp_path, target, expected):
    size = large_design(tmp_path, target=target).target
    assert {key: getattr(size, key) for key in expected} == pytest.approx(expected, rel=0.12)


def test_a_budget_is_divided_as_the_law_has_it(tmp_path):
    outcome = invented_outcome(large_design(tmp_path, target={"flops": 1e21}))
    a, b = KNOWN.alpha, KNOWN.beta
    best = (a * KNOWN.A / (b * KNOWN.B)) ** (1 / (a + b)) * (1e21 / 6) ** (b / (a + b))
    forecast = outcome.forecast
    assert forecast.parameters == pytest.approx(best, rel=0.1)
    assert outcome.target.flops == pytest.approx(1e21)
    assert forecast.loss == pytest.approx(KNOWN.loss(forecast.parameters, forecast.tokens), 1e-4)
    assert [caution.split()[2] for caution in outcome.cautions()] == ["reads"]


def test_the_best_rates_trend_reaches_the_target_and_the_report(tmp_path):
    design = large_design(tmp_path, lr_factors=[0.25, 0.5, 1, 2])

    def best(parameters):
        return 0.4 * (parameters / design.target.parameters) ** -0.2

    outcome = invented_outcome(design, lambda n, factor: 0.01 * math.log(factor / best(n)) ** 2)
    assert outcome.resolved.optimizer.lr == pytest.approx(0.4 * 3e-3)
    assert not any("lr_factors" in caution for caution in outcome.cautions())
    write_ladder_report(outcome, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<svg") == 4
    at_edge = invented_outcome(design, lambda _, factor: 0.01 / factor)
    assert at_edge.lr_factor == 2
    assert any("outside lr_factors" in caution for caution in at_edge.cautions())


def test_a_diverged_rung_is_left_out_and_named(tmp_path):
    design = large_design(tmp_path)
    top = design.rungs[-1].shape
    outcome = invented_outcome(design, lambda n, _: math.inf if n == top.parameters else 0)
    assert len(outcome.rows()) == 12
    assert any(f"diverged, up to width {top.width}" in one for one in outcome.cautions())
    write_ladder_report(outcome, tmp_path / "report.html")
    with pytest.raises(treadle.TreadleError, match="15 of the 15"):
        invented_outcome(design, lambda *_: math.inf)


def test_a_dry_run_of_a_plain_recipe_counts_the_cost_and_writes_nothing(finished, cli, tmp_path):
    plain = ("ladder", "run", finished / "base.yaml", "target.parameters=100M", "train.steps=999")
    result = cli(*plain, "--out", tmp_path / "out", "--dry-run", "--slurm", "--json").json
    assert (result["runs"], "#SBATCH" in result["script"]) == (15, True)
    assert not (tmp_path / "out").exists()
    planned = cli("ladder", "run", finished / "ladder.yaml", "--dry-run", "--json").json
    folder, flops = CampaignFolder.open(finished / "out"), 0
    for name, receipt in folder.read_receipts().items():
        shape = treadle.Recipe.load(folder.run(name).recipe).model.shape()
        flops += receipt.tokens_trained * shape.flops_per_token(32)
    assert planned["flops"] == flops


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("widths=[8,16,24]", "at least 4"),
        ("widths=[8,16,24,128]", "as much as the target itself"),
        ("widths=null", "leaves no room"),
        ("rungs=6", "no effect beside widths"),
        ("horizons=[0.1,0.10001]", "too short to differ"),
        ("target.flops=1e12", "leave one of the three out"),
        ("target.parameter=1M", "Did you mean"),
        ("model.from=a/model", "from scratch"),
        ("schedule.steps=10", "fits one length"),
        ("quantize.start_step=2", "fits one length"),
        ("data.validation_fraction=0", "some validation"),
    ],
)
def test_mistakes_are_refused_before_any_training(cli, tmp_path, override, message):
    outcome = cli("ladder", "run", tiny_ladder(tmp_path), override, "--out", tmp_path / "out")
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()


@pytest.mark.external
def test_slurm_gives_the_same_forecast(finished, cli, slurm_cluster, tmp_path):
    earlier = set(slurm_cluster.job_ids())
    flags = ("--out", tmp_path / "out", "--slurm", "--jobs", 4, "--json")
    result = cli("ladder", "run", finished / "ladder.yaml", *flags).json
    assert len(set(slurm_cluster.job_ids()) - earlier) == 8
    local = json.loads((finished / "out/forecast.json").read_text())
    assert result["forecast"] == pytest.approx(local["forecast"], rel=1e-3)

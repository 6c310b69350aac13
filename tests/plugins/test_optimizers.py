"""A plug-in's optimizer, its options, and what a run records of it."""

import hashlib
import re
import shutil

import pytest
import torch

import treadle
from support.plugins import LION, write_plugin, write_recipe
from support.runs import assert_identical, tensors
from support.tiny import tiny_recipe
from treadle.architecture.parameters import ParameterSpec
from treadle.model.steps import StepSettings
from treadle.optim.optimizer import Optimizer
from treadle.parallel.slices import ParameterSlice
from treadle.planning.resolve import resolve
from treadle.plugins import registry


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tiny_recipe(tmp_path, ["train.steps=4"]), tmp_path)


def test_lion_equals_the_papers_algorithm_and_skips_a_bad_step(tmp_path):
    treadle.load_plugin(LION)
    settings = resolve(tiny_recipe(tmp_path, ["optimizer.name=lion"])).optimizer
    generator = torch.Generator().manual_seed(0)
    specs = [ParameterSpec("a", (5, 7), "matrices"), ParameterSpec("b", (7,), "norms")]
    parts = [
        ParameterSlice(s, torch.nn.Parameter(torch.randn(s.size, generator=generator)), (0, 0))
        for s in specs
    ]
    optimizer = Optimizer(parts, settings)
    weights = [part.weight.double() for part in parts]
    momenta = [torch.zeros_like(weight) for weight in weights]
    for step in range(1, 21):
        grads = [torch.randn(spec.size, generator=generator) * step / 50 for spec in specs]
        if step == 7:
            grads[0][0, 0] = torch.inf
        for part, grad in zip(parts, grads, strict=True):
            part.parameter.grad = grad.clone()
        optimizer.update(StepSettings(step, 0.01, 0.5, False, 1.0), torch.ones(()))
        clip = min(1, 1 / float(torch.cat([grad.flatten() for grad in grads]).norm()))
        for n, decay in enumerate([0.5, 0] if step != 7 else []):
            direction = torch.sign(0.9 * momenta[n] + 0.1 * clip * grads[n])
            weights[n] = weights[n] - 0.01 * (direction + decay * weights[n])
            momenta[n] = 0.99 * momenta[n] + 0.01 * clip * grads[n]
    for part, weight in zip(parts, weights, strict=True):
        torch.testing.assert_close(part.weight, weight.float())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.beta_2=0.9", "Did you mean 'beta2'"),
        ("optimizer.eps=1e-6", "optimizer.eps has no effect"),
        ("optimizer.name=loin", "no optimizer 'loin' (known: auto, adamw, muon, lion)"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(cli, recipe, tmp_path, override, message):
    out = tmp_path / "run"
    done = cli("train", recipe, "optimizer.name=lion", override, "--plugin", LION, "--out", out)
    assert (done.code, out.exists()) == (2, False)
    assert message in done.err


def test_options_are_typed_and_a_saved_recipe_keeps_a_null(tmp_path):
    source = """
    @treadle.offer("mine")
    class Mine(treadle.Optimizer):
        class Options(treadle.Options):
            limit: int | None = 3
            sizes: dict[str, list[int]] = {"a": [1]}
    """
    treadle.load_plugin(write_plugin(tmp_path / "mine.py", source))
    with pytest.raises(treadle.RecipeError, match="limit: should be a valid integer"):
        resolve(tiny_recipe(tmp_path, ["optimizer.name=mine", "optimizer.limit=many"]))
    resolved = resolve(tiny_recipe(tmp_path, ["optimizer.name=mine", "optimizer.limit=null"]))
    identity = resolve(treadle.Recipe.load(write_recipe(resolved, tmp_path))).identity()
    assert identity == resolved.identity()
    assert (identity["optimizer.limit"], identity["optimizer.sizes.a"]) == (None, [1])


def test_plan_counts_its_state(cli, recipe):
    adamw = cli("plan", recipe, "--json").json["memory_gib"]
    lion = cli("plan", recipe, "optimizer.name=lion", "--plugin", LION, "--json").json["memory_gib"]
    assert lion["optimizer"] == adamw["optimizer"] / 2 == adamw["gradients"]


def test_a_run_needs_its_plugin_to_go_on_and_notices_a_change(cli, recipe, tmp_path):
    plugin, run = shutil.copy(LION, tmp_path), tmp_path / "run"
    train = ("train", recipe, "optimizer.name=lion", "--plugin", plugin)
    assert cli(*train, "--out", tmp_path / "whole").code == 0
    assert cli(*train, "--out", run, "--stop-at", 2).code == 75
    version = f"lion.py@sha256:{hashlib.sha256(LION.read_bytes()).hexdigest()}"
    missing = cli("train", run / "recipe.yaml", "--out", run)
    assert missing.code == 2
    assert f"'lion' needs the plug-in {version}" in missing.err

    (tmp_path / "lion.py").write_text(LION.read_text() + "# An edit.\n")
    before = tensors(run)
    for where in (("--out", tmp_path / "other", "--continue-from", run), ("--out", run)):
        refused = cli(*train, *where)
        assert refused.code == 2
        assert f"has changed: this was made with {version}" in refused.err
    assert all(torch.equal(value, before[key]) for key, value in tensors(run).items())
    accepted = re.search(r"add: (\S+)", refused.err)[1]
    assert cli(*train, accepted, "--out", run, "--stop-at", 3).code == 75
    assert cli(*train, "--out", run).code == 0
    assert_identical(run, tmp_path / "whole")

    for command in (
        ("report", run, "--out", tmp_path / "page.html"),
        ("generate", run, "the", "--max-tokens", 2),
        ("rows", run, 1),
        ("export", run / "checkpoints" / "step-4", "--format", "hf", "--out", tmp_path / "hf"),
    ):
        assert cli(*command).code == 0, command


def test_an_installed_package_needs_no_flag(cli, recipe, tmp_path, monkeypatch):
    (tmp_path / "site" / "lab_ideas-1.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "lab_ideas").mkdir()
    source = LION.read_text().replace('offer("lion")', 'offer("lab_lion")')
    (tmp_path / "site" / "lab_ideas" / "__init__.py").write_text(source)
    info = tmp_path / "site" / "lab_ideas-1.dist-info"
    (info / "METADATA").write_text("Name: lab_ideas\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[treadle.plugins]\nideas = lab_ideas\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(registry, "_offers", {})
    registry._import_installed.cache_clear()
    assert cli("train", recipe, "optimizer.name=lab_lion", "--out", tmp_path / "run").code == 0
    saved = treadle.Recipe.load(tmp_path / "run" / "recipe.yaml")
    assert saved.plugins["optimizer/lab_lion"].startswith("lab_ideas@sha256:")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "line 2: ZeroDivisionError"),
        ("def", "SyntaxError"),
        ("@treadle.offer('x')\nclass X: pass", "must derive from"),
        ("@treadle.offer('lion')\nclass X(treadle.Optimizer): pass", "both offer 'lion'"),
        ("@treadle.offer('adamw')\nclass X(treadle.Optimizer): pass", "'adamw' is built in"),
    ],
)
def test_a_faulty_plugin_is_bad_input(cli, recipe, tmp_path, source, message):
    faulty = write_plugin(tmp_path / "faulty.py", source)
    done = cli("plan", recipe, "--plugin", LION, "--plugin", faulty)
    assert done.code == 2
    assert message in done.err

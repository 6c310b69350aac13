import shutil

import pytest

import treadle
from support.runs import assert_identical, metrics, tensors
from support.tiny import tiny_recipe, write_corpus
from treadle.errors import InputError
from treadle.planning.resolve import resolve
from treadle.run_folder import RunFolder

FEATURES = {
    "plain": {},
    "muon in bf16": {"optimizer.name": "muon", "train.precision": "bf16"},
    "masked, in passes": {"data.document_masking": True, "train.micro_batch_size": 3},
    "several epochs": {"data.sources.text.limit": 4, "data.validation_fraction": 0},
    "few levels": {"quantize": {"levels": 3, "start_step": 4}},
    "float8": {"float8": {"recipe": "tensorwise", "until": 0.75}},
    "gossip": {"gossip": {"workers": 4, "scheme": "atc", "adaptive_consensus": {}}},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_resuming_in_warmup_plateau_and_decay_is_exact(tmp_path, feature):
    """Seen in other trainers: after a restart, a later epoch is shuffled in another way; a
    resumed run takes its decayed rate for the peak.
    """
    recipe = tiny_recipe(tmp_path, FEATURES[feature])
    whole = treadle.train(recipe, tmp_path / "whole")
    for step in (1, 5, 11):
        assert treadle.train(recipe, tmp_path / "run", stop_at=step).steps == step
    assert treadle.train(tmp_path / "run/recipe.yaml", tmp_path / "run").val_loss == whole.val_loss
    assert_identical(tmp_path / "run", tmp_path / "whole")
    for key in ("step", "tokens", "lr", "loss", "epochs/text"):
        assert metrics(tmp_path / "run", key) == metrics(tmp_path / "whole", key)
    assert (metrics(tmp_path / "run", "epochs/text")[-1] > 3) == (feature == "several epochs")


def test_repeating_a_command_changes_nothing(tmp_path, capsys):
    recipe = tiny_recipe(tmp_path)
    assert treadle.train(recipe, tmp_path / "run", stop_at=3).status == "stopped"
    assert treadle.train(recipe, tmp_path / "run", stop_at=3).steps == 3
    result = treadle.train(recipe, tmp_path / "run")
    written = (tmp_path / "run/model/model.safetensors").stat().st_mtime_ns
    assert treadle.train(recipe, tmp_path / "run") == result
    assert (tmp_path / "run/model/model.safetensors").stat().st_mtime_ns == written
    assert "already finished" in capsys.readouterr().err


def test_a_report_is_never_stale_or_missing(tmp_path):
    class Look(treadle.Hook):
        def on_start(self, run):
            seen.extend([run.folder.report.exists(), scrap.exists()])

    recipe, seen = tiny_recipe(tmp_path, ["logging.report=true"]), []
    run, scrap = RunFolder(tmp_path / "run"), tmp_path / "run/.result.json.0123abcd.partial"
    treadle.train(recipe, run.path, stop_at=3)
    scrap.touch()
    treadle.train(recipe, run.path, hooks=[Look()])
    assert seen == [False, False]
    run.report.unlink()  # As after a kill between the result and the report.
    treadle.train(recipe, run.path)
    assert "finished" in run.report.read_text()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("seed=1", "seed was 42, now 1"),
        ("model.ffn=96", "model.ffn was 64, now 96"),
        ("train.batch_size=8", "train.batch_size"),
        ("optimizer.lr=1e-3", "step 1 would have had lr"),
        ("train.steps=4", "train.steps was 12, now 4"),
        ("quantize.levels=17", "quantize"),
    ],
)
@pytest.mark.parametrize("stop_at", [5, None])
def test_an_unsafe_change_is_named_and_nothing_is_touched(tmp_path, change, named, stop_at):
    recipe = tiny_recipe(tmp_path)
    treadle.train(recipe, tmp_path / "run", stop_at=stop_at)
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]
    with pytest.raises(InputError, match=named if stop_at else change.partition("=")[0]):
        treadle.train(recipe.with_overrides([change]), tmp_path / "run")
    assert [path.read_bytes() for path in files] == before


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    recipe = tiny_recipe(tmp_path)
    treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe, tmp_path / "run", stop_at=5)
    shutil.move(tmp_path / "corpus.jsonl", tmp_path / "moved.jsonl")
    write_corpus(tmp_path / "corpus.jsonl", seed=1)
    with pytest.raises(InputError, match="'text' has changed"):
        treadle.train(recipe, tmp_path / "run")
    moved = recipe.with_overrides({"data.sources.text.path": str(tmp_path / "moved.jsonl")})
    treadle.train(moved, tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_hardware_and_housekeeping_keys_may_change(tmp_path):
    recipe = tiny_recipe(tmp_path)
    whole = treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe, tmp_path / "run", stop_at=5)
    changed = recipe.with_overrides(
        ["train.micro_batch_size=1", "eval.every=3", "train.recompute_every=2"]
    )
    result = treadle.train(changed, tmp_path / "run")
    assert result.hardware["micro_batch_size"] == 1
    assert result.val_loss == pytest.approx(whole.val_loss, abs=1e-5)


def test_what_auto_chose_is_reused(tmp_path, monkeypatch):
    recipe = tiny_recipe(tmp_path)
    treadle.train(recipe, tmp_path / "run", stop_at=5)
    monkeypatch.setattr("treadle.training.choices._memory_bytes", lambda _: 1)
    assert treadle.train(recipe, tmp_path / "fresh").hardware["micro_batch_size"] == 1
    assert treadle.train(recipe, tmp_path / "run").hardware["micro_batch_size"] == 4
    assert treadle.Recipe.load(tmp_path / "run/recipe.yaml").train.micro_batch_size == "auto"


def test_weights_may_change_on_resume(tmp_path, capsys):
    """Seen in other trainers: new source weights make a run skip or repeat rows."""
    other = {"path": str(write_corpus(tmp_path / "other.jsonl", seed=1)), "weight": 1}
    recipe = tiny_recipe(tmp_path, {"data.sources.text.weight": 1, "data.sources.other": other})
    treadle.train(recipe, tmp_path / "run", stop_at=6)
    treadle.train(recipe.with_overrides(["data.sources.text.weight=0"]), tmp_path / "run")
    assert "data.sources.text.weight was 1.0, now 0.0" in capsys.readouterr().err
    shares = metrics(tmp_path / "run", "share/text")
    assert shares[-1] == pytest.approx(shares[5] / 2)


@pytest.mark.parametrize("schedule", ["wsd", "cosine", "constant"])
def test_a_finished_run_takes_a_new_mixture_from_before_its_decay(tmp_path, schedule):
    other = {"path": str(write_corpus(tmp_path / "other.jsonl", seed=1)), "weight": 1}
    changes = {"data.sources.text.weight": 1, "data.sources.other": other}
    recipe = tiny_recipe(tmp_path, changes | {"schedule.name": schedule})
    treadle.train(recipe, tmp_path / "run")
    mixed = recipe.with_overrides(["data.sources.text.weight=0"])
    if schedule != "wsd":
        with pytest.raises(InputError, match="no step would be left for the new mixture"):
            treadle.train(mixed, tmp_path / "branch", continue_from=tmp_path / "run")
        return
    treadle.train(mixed, tmp_path / "branch", continue_from=tmp_path / "run")
    before, after = (metrics(tmp_path / name, "share/text") for name in ("run", "branch"))
    assert after[:9] == before[:9]
    assert after[-1] == pytest.approx(before[8] * 9 / 12)


def test_a_cooldown_follows_its_new_curve(tmp_path):
    """Seen in other trainers: a checkpoint's rate wins over the one that was asked for."""
    recipe = tiny_recipe(tmp_path, {"train.steps": 100})
    cooldown = recipe.with_overrides(
        ["train.steps=10", "schedule.decay_fraction=0.4", "schedule.decay_shape=linear"]
    )
    treadle.train(recipe, tmp_path / "long", stop_at=6)
    treadle.train(cooldown, tmp_path / "branch", continue_from=tmp_path / "long")
    treadle.train(cooldown, tmp_path / "fresh")
    assert metrics(tmp_path / "branch", "lr")[5:] == pytest.approx(
        [3e-3, 2.4e-3, 1.8e-3, 1.2e-3, 0.6e-3]
    )
    assert_identical(tmp_path / "branch", tmp_path / "fresh")


@pytest.mark.parametrize("feature", [{}, {"gossip.workers": 2}, {"schedule.name": "constant"}])
def test_a_finished_run_is_extended_from_before_its_decay(tmp_path, feature):
    short = tiny_recipe(tmp_path, {"checkpoint": {"every": 2, "keep": 1}} | feature)
    long = short.with_overrides(["train.steps=20"])
    treadle.train(long, tmp_path / "fresh")
    first = treadle.train(short, tmp_path / "run")
    treadle.train(long, tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "fresh")
    assert metrics(tmp_path / "run", "loss") == metrics(tmp_path / "fresh", "loss")
    kept = RunFolder(tmp_path / "run/earlier/steps-12")
    assert kept.read_result() == first
    assert kept.model.is_dir()
    assert metrics(kept.path, "step")[-1] == 12


def test_a_failed_extension_leaves_the_shorter_runs_results_as_they_were(tmp_path):
    class Fail(treadle.Hook):
        def on_step(self, report):
            raise treadle.TreadleError("no luck")

        def on_end(self, result):
            ended.append((result.status, result.steps))

    short, ended = tiny_recipe(tmp_path, {"schedule.name": "constant"}), []
    long = short.with_overrides(["train.steps=20"])
    first = treadle.train(short, tmp_path / "run")
    (tmp_path / "run/answers.csv").write_text("of the shorter run")
    with pytest.raises(treadle.TreadleError, match="no luck"):
        treadle.train(long, tmp_path / "run", hooks=[Fail()])
    assert ended == [("failed", 13)]
    assert treadle.train(long, tmp_path / "run").steps == 20
    kept = RunFolder(tmp_path / "run/earlier/steps-12")
    assert kept.read_result() == first
    assert kept.answers.read_text() == "of the shorter run"


def test_a_length_in_epochs_may_not_bend_the_rates_by_following_the_sources(tmp_path):
    other = {"path": str(write_corpus(tmp_path / "other.jsonl", seed=1)), "weight": 1}
    changes = {"data.sources.text.weight": 1, "data.sources.other": other}
    recipe = tiny_recipe(tmp_path, changes | {"train.epochs": 0.05, "schedule.name": "cosine"})
    treadle.train(recipe, tmp_path / "run", stop_at=6)
    with pytest.raises(InputError, match=r"the length was \d+ steps.*step 3 would have had lr"):
        treadle.train(recipe.with_overrides(["data.sources.other.weight=0"]), tmp_path / "run")


def test_an_extension_that_would_not_equal_a_fresh_run_is_refused(tmp_path):
    recipe = tiny_recipe(tmp_path, {"schedule.name": "cosine"})
    treadle.train(recipe, tmp_path / "run")
    with pytest.raises(InputError, match="would not equal a fresh run"):
        treadle.train(recipe.with_overrides(["train.steps=20"]), tmp_path / "run")


def test_carrying_everything_over_is_a_resume(tmp_path):
    recipe = tiny_recipe(tmp_path, {"checkpoint.keep_at": [5]})
    treadle.train(recipe, tmp_path / "whole")
    start = {"model.from": str(tmp_path / "whole/checkpoints/step-5")}

    def losses(name, **carry):
        treadle.train(recipe.with_overrides(start | {"model.carry": carry}), tmp_path / name)
        return metrics(tmp_path / name, "loss")

    rest = metrics(tmp_path / "whole", "loss")[5:]
    assert losses("all", optimizer=True, data=True, step=True) == rest
    fresh_moments = losses("no optimizer", data=True, step=True)
    assert fresh_moments[0] == rest[0]
    assert fresh_moments[1] != rest[1]
    from_step_one = losses("no step", optimizer=True, data=True)
    assert (len(from_step_one), from_step_one[0]) == (12, rest[0])
    assert losses("no data", optimizer=True, step=True)[0] != rest[0]


def test_carrying_the_optimizer_carries_its_name_and_settings(tmp_path):
    muon = {"name": "muon", "lr": 0.014, "momentum": 0.8, "beta2": 0.99, "clip": None}
    recipe = tiny_recipe(tmp_path, {"optimizer": muon, "checkpoint.keep_at": [5]})
    treadle.train(recipe, tmp_path / "whole")
    carry = {"optimizer": True, "data": True, "step": True}
    model = {"from": str(tmp_path / "whole/checkpoints/step-5"), "carry": carry}
    branch = recipe.with_overrides({"model": model, "optimizer": {}})
    treadle.train(branch, tmp_path / "branch")
    assert_identical(tmp_path / "branch", tmp_path / "whole")
    slower = resolve(branch.with_overrides(["optimizer.lr=1e-3"])).optimizer
    assert (slower.name, slower.lr, slower.momentum) == ("muon", 1e-3, 0.8)
    stored = resolve(branch.with_overrides(["defaults=1", "optimizer.name=muon"])).optimizer
    assert (stored.lr, stored.momentum) == (5e-5, 0.9)


def test_a_run_outlives_the_model_that_it_started_from(tmp_path):
    treadle.train(tiny_recipe(tmp_path), tmp_path / "base")
    recipe = tiny_recipe(tmp_path, {"model": {"from": str(tmp_path / "base")}, "tokenizer": None})
    treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe, tmp_path / "run", stop_at=5)
    shutil.rmtree(tmp_path / "base")
    treadle.train(recipe, tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"parallel.shard": 2}, "needs 2 processes, not 1"),
        ({"model.carry.step": True}, "has nothing left"),
        ({"model.init.name": "lingua"}, "model.init has no effect beside model.from"),
    ],
)
def test_a_refused_recipe_leaves_no_folder(tmp_path, changes, named):
    treadle.train(tiny_recipe(tmp_path, ["train.steps=2"]), tmp_path / "base")
    changes = changes | {"train.steps": 2}
    recipe = tiny_recipe(tmp_path, {"model.from": str(tmp_path / "base")} | changes)
    with pytest.raises(treadle.RecipeError, match=named):
        treadle.train(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["model", "answers.csv", "held_out.jsonl", "report.html"])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"would overwrite {name}"):
        treadle.train(tiny_recipe(tmp_path), tmp_path)


def test_a_recipe_of_the_users_is_kept(tmp_path):
    given = "# mine\n" + tiny_recipe(tmp_path).to_yaml()
    (tmp_path / "recipe.yaml").write_text(given)
    treadle.train(tmp_path / "recipe.yaml", tmp_path)
    assert (tmp_path / "recipe-as-given.yaml").read_text() == given


def test_retention_keeps_newest_every_nth_best_and_the_last_before_the_decay(tmp_path):
    settings = {"every": 1, "keep": 2, "keep_every": 7, "keep_best": 1, "keep_at": [3]}
    # The text to validate on is unlike the corpus, so that its loss rises again.
    (tmp_path / "other.txt").write_text("Zebras quickly vex jumpy wolves, 1234567890! " * 9)
    changes = {"checkpoint": settings, "train.steps": 20, "eval.every": 1, "optimizer.lr": 0.02}
    changes |= {"data.validation": str(tmp_path / "other.txt"), "train.final_model": "best"}
    result = treadle.train(tiny_recipe(tmp_path, changes), tmp_path / "run")
    losses = metrics(tmp_path / "run", "val_loss")
    best = losses.index(min(losses)) + 1
    assert best < 14
    assert RunFolder(tmp_path / "run").checkpoint_steps() == sorted({best, 3, 7, 14, 16, 19, 20})
    assert (result.model_step, result.val_loss) == (best, min(losses))
    final = treadle.load(tmp_path / "run", precision="fp32").model.model.embed_tokens.weight
    assert final.equal(tensors(tmp_path / "run", best)["0/weights/model.embed_tokens.weight"])

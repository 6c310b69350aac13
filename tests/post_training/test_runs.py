"""Layouts, resuming, plans, campaigns and reports of runs that have a second model."""

import json
import math
import shutil

import pytest

import treadle
from support.campaigns import write_campaign
from support.models import small_bpe, write_tiny_model
from support.pairs import assert_same_gradients, first_gradients, post_recipe
from support.runs import assert_identical, metrics, train_on_ranks
from support.tiny import tiny_recipe
from treadle.checkpoint.reader import open_checkpoint
from treadle.planning.plan import plan
from treadle.planning.preflight import preflight
from treadle.run_folder import RunFolder
from treadle.training import attempt

LONGER = ["train.steps=3", "train.batch_size=3", "data.validation_fraction=0.1"]
LONGER += ["train.micro_batch_size=1", "checkpoint.every=1", "checkpoint.keep=3"]


def dpo(root, *overrides):
    return post_recipe(
        root / "model", root / "pairs30.jsonl", {"name": "dpo"}, [*LONGER, *overrides]
    )


def distill(root, *overrides):
    objective = {"name": "distill", "teacher": str(root / "other")}
    return post_recipe(root / "model", root / "answers30.jsonl", objective, [*LONGER, *overrides])


def test_two_ranks_match_one_and_resume_exactly(root, tmp_path):
    """Three pairs on two ranks leave one of them idle for a pass."""
    cases = {
        "dpo": (dpo(root), "parallel.shard=2"),
        "tensor": (dpo(root), "parallel.tensor=2"),
        "lora": (dpo(root, "lora.rank=2"), "parallel.shard=2"),
        "distill": (distill(root), "parallel.shard=2"),
    }
    spread = {name: recipe.with_overrides([layout]) for name, (recipe, layout) in cases.items()}
    jobs = [(recipe, tmp_path / name, None) for name, recipe in spread.items()]
    train_on_ranks(2, jobs + [(spread["dpo"], tmp_path / "resumed", stop) for stop in (2, None)])
    assert_identical(tmp_path / "resumed", tmp_path / "dpo")
    for name, (recipe, _) in cases.items():
        run, alone = tmp_path / name, tmp_path / f"{name}-alone"
        result = treadle.train(recipe, alone)
        for key in ("loss", "grad_norm", "tokens", "divergence" if name == "distill" else "margin"):
            assert metrics(run, key) == pytest.approx(metrics(alone, key), rel=1e-4, abs=1e-5), key
        assert RunFolder(run).read_result().val_metrics == pytest.approx(
            result.val_metrics, abs=1e-4
        )
        if name != "lora":  # Half of the adapters' first gradients are zero.
            assert_same_gradients(first_gradients(run), first_gradients(alone))


@pytest.mark.parametrize("lora", [[], ["lora.rank=2", "lora.base=nf4"]])
def test_a_run_that_carries_the_optimizer_keeps_the_reference(root, tmp_path, lora):
    treadle.train(dpo(root, *lora), tmp_path / "whole")
    carry = [f"model.carry.{part}=true" for part in ("optimizer", "data", "step")]
    start = f"model.from={tmp_path / 'whole/checkpoints/step-1'}"
    treadle.train(dpo(root, *lora, start, *carry), tmp_path / "branch")
    assert metrics(tmp_path / "branch", "loss") == metrics(tmp_path / "whole", "loss")[1:]


def test_adapters_that_are_carried_from_fine_tuning_are_part_of_the_reference(root, tmp_path):
    tuned = distill(root, "lora.rank=2").with_overrides({"objective": {"name": "next_token"}})
    treadle.train(tuned, tmp_path / "tuned")
    start = [f"model.from={tmp_path / 'tuned'}", "model.carry.optimizer=true", "train.steps=1"]
    treadle.train(dpo(root, "lora.rank=2", *start), tmp_path / "run")
    assert metrics(tmp_path / "run", "margin") == pytest.approx([0], abs=1e-5)


def test_a_checkpoint_that_its_run_may_delete_is_no_second_model(root, tmp_path):
    treadle.train(dpo(root), going := tmp_path / "going", stop_at=1)
    for recipe in (dpo(root, f"model.from={going}"), distill(root, f"objective.teacher={going}")):
        with pytest.raises(treadle.InputError, match="deletes its older checkpoints"):
            treadle.train(recipe, tmp_path / "refused")
    copy = shutil.copytree(going / "checkpoints/step-1", tmp_path / "copy")
    preflight(distill(root, f"objective.teacher={copy}"))

    with_lora = dpo(root, f"model.from={going}", "lora.rank=2")  # Its checkpoints hold the base.
    treadle.train(with_lora, tmp_path / "whole")
    treadle.train(with_lora, tmp_path / "run", stop_at=2)
    shutil.rmtree(going)
    treadle.train(with_lora, tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_with_lora_the_reference_is_the_model_without_its_adapters(root, tmp_path):
    shared = dpo(root, "lora.rank=2", "lora.rows=[32,46]", "optimizer.lr=0.02")
    apart = shared.with_overrides({"objective.reference": str(root / "model")})
    assert "reference" in plan(apart).memory_gib.keys() - plan(shared).memory_gib.keys()
    treadle.train(shared, tmp_path / "shared")
    treadle.train(apart, tmp_path / "apart")
    first, *later = metrics(tmp_path / "shared", "loss")
    assert first == pytest.approx(math.log(2))
    assert later != pytest.approx([first] * 2, abs=1e-3)
    assert [first, *later] == pytest.approx(metrics(tmp_path / "apart", "loss"), abs=1e-5)


@pytest.mark.parametrize(
    ("make", "key", "name"), [(distill, "objective.teacher", "other"), (dpo, "model.from", "model")]
)
def test_the_second_model_may_move_but_neither_change_nor_go(root, tmp_path, make, key, name):
    def at(place):
        return make(root, f"{key}={tmp_path / place}")

    treadle.train(make(root), tmp_path / "whole")
    shutil.copytree(root / name, tmp_path / "first")
    treadle.train(at("first"), tmp_path / "run", stop_at=2)
    (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(treadle.InputError, match=f"{key}.*There is no model"):
        treadle.train(at("first"), tmp_path / "run")
    write_tiny_model(tmp_path / "changed", levels=3)
    with pytest.raises(treadle.InputError, match=r"the (teacher|reference model) has changed"):
        treadle.train(at("changed"), tmp_path / "run")
    treadle.train(at("moved"), tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_run_says_where_its_extended_teacher_has_gone(root, tmp_path):
    first, student = tmp_path / "first", tmp_path / "student"
    treadle.train(distill(root, "train.steps=1"), first)
    recipe = distill(root, f"objective.teacher={first}")
    treadle.train(recipe, student, stop_at=1)
    treadle.train(distill(root, "train.steps=2", "checkpoint.keep=1"), first)
    with pytest.raises(treadle.InputError, match="earlier/steps-1/model") as refusal:
        preflight(recipe, student)
    advice = str(refusal.value).split()[-1]
    moved = preflight(recipe.with_overrides([advice]), student).second_model
    began = open_checkpoint(RunFolder(student).checkpoint(1)).manifest.fingerprints
    assert moved.fingerprint == began[moved.title]
    shutil.rmtree(first / "earlier")
    with pytest.raises(treadle.InputError, match=r"no longer holds the teacher.*Name a copy"):
        preflight(recipe, student)


@pytest.mark.parametrize("key", ["objective.teacher", "model.from"])
def test_weights_that_are_replaced_as_a_run_starts_are_refused(root, tmp_path, monkeypatch, key):
    model = write_tiny_model(tmp_path / "model")

    def replace_weights(*_):
        shutil.rmtree(model)
        write_tiny_model(model, levels=3)

    monkeypatch.setattr(attempt, "check_room", replace_weights)
    with pytest.raises(treadle.InputError, match="were replaced while"):
        treadle.train(distill(root, f"{key}={model}"), tmp_path / "run")


def test_new_tokens_start_alike_in_the_model_and_its_reference(root, tmp_path):
    treadle.train(dpo(root, "special_tokens=[cat]", "model.vocab_size=384"), tmp_path)
    assert metrics(tmp_path, "margin")[0] == 0


@pytest.mark.parametrize("experts", [None, {"count": 4, "active": 2}])
def test_in_bf16_the_reference_rounds_as_the_model_does(root, tmp_path, experts):
    model = write_tiny_model(tmp_path / "model", shape={"experts": experts})
    recipe = dpo(root, f"model.from={model}", "train.precision=bf16", "train.steps=1")
    assert treadle.train(recipe, tmp_path / "run").initial_val_metrics["val_margin"] == 0


def test_a_new_student_takes_the_teachers_tokenizer_and_learns_from_text(tmp_path):
    teacher = write_tiny_model(tmp_path / "teacher", small_bpe(), shape={"vocab_size": 330})
    keys = {"objective": {"name": "distill", "teacher": str(teacher)}, "logging.report": True}
    with pytest.raises(treadle.RecipeError, match="another vocabulary"):
        treadle.train(tiny_recipe(tmp_path, keys), tmp_path / "run")
    result = treadle.train(tiny_recipe(tmp_path, keys | {"tokenizer": None}), tmp_path / "run")
    first, *_, last = metrics(tmp_path / "run", "divergence")
    assert last < first
    assert "Divergence from the teacher" in (tmp_path / "run/report.html").read_text()
    plain = {"model": {"from": str(teacher)}, "tokenizer": None, "train.steps": 1}
    of_teacher = treadle.train(tiny_recipe(tmp_path, plain), tmp_path / "plain").initial_val_loss
    assert result.val_metrics["val_teacher_loss"] == pytest.approx(of_teacher, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "override", "message"),
    [
        (dpo, "gossip.workers=3", "gossip does not combine"),
        (dpo, "train.z_loss=1.0", "does not combine with train.z_loss"),
        (dpo, "objective.temperature=2", "temperature has no effect on dpo"),
        (dpo, "data.sources.rows.loss_on=all", "do not apply to pairs"),
        (dpo, "data.sources.rows.kind=text", "pairs, not from text"),
        (dpo, "objective.name=next_token", "holds pairs"),
        (distill, "parallel.tensor=2", "does not combine with parallel.tensor"),
        (distill, "objective.beta=2", "between 0 and 1"),
        (distill, "objective.teacher=null", "needs a teacher"),
        (distill, "model.vocab_size=384", "must not exceed the teacher's"),
        (distill, "data.sources.rows.kind=pairs", "pairs are for objective.name: dpo"),
    ],
)
def test_what_cannot_work_is_refused_before_training(root, tmp_path, make, override, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make(root, override), tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_plan_counts_the_second_model(root):
    parameters = treadle.load(root / "other").model.shape.parameters
    reference = dpo(root, f"objective.reference={root / 'other'}")
    assert plan(reference).memory_gib["reference"] * 2**30 == 4 * parameters
    assert plan(distill(root)).memory_gib["teacher"] * 2**30 > 4 * parameters
    free = plan(dpo(root, "objective.reference_free=true"))
    assert "reference" not in free.memory_gib
    assert plan(dpo(root)).hours == pytest.approx(4 / 3 * free.hours)


def test_the_layout_leaves_room_for_a_teacher(root):
    alone = distill(root).with_overrides({"objective": {"name": "next_token"}})
    just_enough = 4 * 16 * plan(alone).parameters / 2**30
    assert "shard 1" in plan(alone, 2, device_memory_gib=just_enough).layout
    assert "shard 2" in plan(distill(root), 2, device_memory_gib=just_enough).layout


def test_finetune_chooses_dpo_and_reports_on_it(cli, root, tmp_path):
    overrides = ["optimizer.lr=1e-3", "train.epochs=3", "logging.samples=1", "train.kernels=plain"]
    done = cli(
        "finetune", root / "model", root / "pairs30.jsonl", *overrides, "--out", tmp_path, "--json"
    )
    assert done.json["initial_val_metrics"]["val_accuracy"] == 0.5
    assert done.json["val_metrics"]["val_accuracy"] == 1  # The chosen answers end in a full stop.
    page = (tmp_path / "report.html").read_text()
    assert all(title in page for title in ("Preference accuracy", "Reward margin", "Answers"))
    [answer] = json.loads((tmp_path / "samples.json").read_text())["answers"]
    assert answer["before"] != answer["after"]


def test_a_campaign_over_beta_ranks_by_accuracy(cli, root, tmp_path):
    (tmp_path / "base.yaml").write_text(dpo(root).to_yaml())
    keys = {"recipe": "base.yaml", "grid": {"objective.beta": [0.1, 1]}, "jobs": 1}
    keys |= {"disk": {"reserve_gib": 0}}
    unfair = write_campaign(tmp_path / "unfair.yaml", **keys, metric="val_loss")
    assert "does not compare" in cli("campaign", "run", unfair, "--out", tmp_path / "no").err
    file = write_campaign(tmp_path / "campaign.yaml", **keys)
    done = cli("campaign", "run", file, "--out", tmp_path / "out", "--json")
    assert "val_accuracy" in json.dumps(done.json)
    results = [json.loads(path.read_text()) for path in (tmp_path / "out").rglob("result.json")]
    assert len({result["val_metrics"]["val_margin"] for result in results}) == 2

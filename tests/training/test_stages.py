"""Runs whose mixture, batch size and sequence length change on the way."""

import json
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from support.corpora import counting, numbered, write_jsonl
from support.questions import sums, write_csv
from support.runs import assert_identical, metrics, train_on_ranks
from support.tiny import tiny_recipe
from treadle.checkpoint.manifest import RunState
from treadle.checkpoint.reader import open_checkpoint
from treadle.data.order.stages import Stages
from treadle.data.rows import IGNORED
from treadle.errors import InputError, RecipeError
from treadle.planning.plan import plan
from treadle.planning.position import open_stream
from treadle.planning.preflight import preflight
from treadle.reports.curves import Curves
from treadle.reports.run_data import read_runs
from treadle.run_folder import RunFolder
from treadle.training.hooks.base import RunInfo
from treadle.training.hooks.progress import ProgressSink

STAGES = [
    {"from_step": 5, "batch_size": 6},
    {"from": 0.7, "weights": {"code": 8}, "seq_len": 80, "batch_size": 3},
]
SIZES = {"text": 20_000, "code": 1_500}
TOKENS = [4 * 32] * 4 + [6 * 32] * 4 + [3 * 80] * 4


def mixed(folder, changes=()):
    if not (code := folder / "code.jsonl").exists():
        write_jsonl(code, numbered(200))
    sources = {"data.sources.text.weight": 1, "data.sources.code": {"path": str(code), "weight": 1}}
    small = {"model.layers": 1, "eval.max_rows": 4, "train.micro_batch_size": 2}
    return tiny_recipe(folder, sources | small).with_overrides(changes)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    changes = {"stages": STAGES, "eval.every": 4, "checkpoint": {"every": 2, "keep": 9}}
    treadle.train(mixed(folder, changes), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A run of 20 steps, in whose sources each token's id is its place."""
    run = preflight(mixed(tmp_path_factory.mktemp("places"), {"train.steps": 20}))
    sources = {name: counting(size, 32) for name, size in SIZES.items()}
    return replace(run, corpus=replace(run.corpus, sources=sources))


def saved(run):
    return treadle.Recipe.load(run / "recipe.yaml")


def test_three_stages_give_the_same_weights_when_killed_and_resumed(whole, tmp_path):
    class Kill(treadle.Hook):
        def on_step(self, report):
            if report.step == step:
                raise treadle.TreadleError("killed")

    for step in (5, 7, 9, 11):  # noqa: B007
        with pytest.raises(treadle.TreadleError, match="killed"):
            treadle.train(saved(whole), tmp_path / "run", hooks=[Kill()])
    treadle.train(saved(whole), tmp_path / "run")
    assert_identical(tmp_path / "run", whole)
    for key in ("loss", "tokens", "share/code", "epochs/code", "val_loss"):
        assert metrics(tmp_path / "run", key) == metrics(whole, key)


def test_two_ranks_match_one_and_resume_exactly(whole, tmp_path):
    recipe = saved(whole).with_overrides(["parallel.shard=2"])
    stops = [(recipe, tmp_path / "resumed", step) for step in (4, 10, None)]
    train_on_ranks(2, [(recipe, tmp_path / "run", None), *stops])
    assert_identical(tmp_path / "run", tmp_path / "resumed")
    assert metrics(tmp_path / "run", "tokens") == metrics(whole, "tokens")
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(whole, "loss"), abs=1e-4)


def test_counts_are_those_of_the_rows_that_were_read(whole, cli):
    steps = [cli("rows", whole, step, "--json").json["rows"] for step in range(1, 13)]
    assert [sum(len(row["tokens"]) for row in rows) for rows in steps] == TOKENS
    rows = [row for rows in steps for row in rows]
    assert [row["number"] for row in rows] == list(range(len(rows)))
    assert metrics(whole, "tokens") == [sum(TOKENS[:step]) for step in range(1, 13)]
    of_code = sum(len(row["tokens"]) for row in rows if row["source"] == "code")
    assert metrics(whole, "share/code")[-1] == pytest.approx(of_code / sum(TOKENS))
    size = preflight(saved(whole)).corpus.tokens["code"]
    assert metrics(whole, "epochs/code")[-1] == pytest.approx(of_code / size, abs=0.005)
    assert metrics(whole, "stage") == [1] * 4 + [2] * 4
    assert Curves(read_runs([whole])).stage_starts == [5, 9]

    planned = plan(saved(whole))
    assert planned.tokens == sum(TOKENS) == sum(stage.tokens for stage in planned.stages)
    assert [stage.micro_batch_size for stage in planned.stages] == [2, 2, 1]
    assert "from step 9, 960 tokens: 3 x 80" in cli("plan", whole / "recipe.yaml").out


STAGE = st.fixed_dictionaries(
    {"batch_size": st.integers(1, 40)},
    optional={
        "seq_len": st.sampled_from([8, 32, 50, 256]),
        "weights": st.fixed_dictionaries({"code": st.sampled_from([0, 1, 30])}),
    },
)


@settings(max_examples=20, deadline=None)
@given(changes=st.lists(STAGE, min_size=1, max_size=4), stop=st.integers(1, 19))
def test_no_text_is_read_twice_in_an_epoch_wherever_the_run_resumes(prepared, changes, stop):
    stages = [{"from": number / 5} | stage for number, stage in enumerate(changes, 1)]
    recipe = prepared.recipe.with_overrides({"stages": stages})
    prepared = replace(prepared, recipe=recipe)
    stream, _ = open_stream(prepared, 0, None)
    manifest = SimpleNamespace(steps=20, state=RunState(), stream=stream.state())
    checkpoint = SimpleNamespace(recipe=recipe, step=stop, manifest=manifest)
    resumed, offset = open_stream(prepared, stop, checkpoint)
    read = defaultdict(list)
    for step in range(1, 21):
        source = stream if step <= stop else resumed
        numbers = prepared.timeline.stages.rows(step, offset)
        for number, row in zip(numbers, source.rows(numbers), strict=True):
            assert len(row.tokens) == prepared.timeline.stages.at(step).seq_len
            read[source.locate(number)[:2]] += row.targets[row.targets != IGNORED].tolist()
    for (name, epoch), targets in read.items():
        assert len(set(targets)) == len(targets)
        assert (name, epoch + 1) not in read or len(targets) == SIZES[name] - 1


def test_a_model_claims_the_context_that_it_was_trained_on(whole):
    assert json.loads((whole / "model/config.json").read_text())["max_position_embeddings"] == 80
    assert open_checkpoint(RunFolder(whole).checkpoint(8)).traits["context"] == 32


def test_validation_keeps_its_rows(whole, tmp_path):
    frozen = saved(whole).with_overrides(["optimizer.lr=0"])
    treadle.train(frozen, tmp_path / "run")
    assert len(set(metrics(tmp_path / "run", "val_loss"))) == 1


def test_a_stage_that_lies_ahead_may_be_added_and_one_behind_may_not(whole, tmp_path):
    plain = saved(whole).with_overrides({"stages": []})
    treadle.train(plain, tmp_path / "run", stop_at=4)
    shutil.copytree(tmp_path / "run", tmp_path / "late")
    treadle.train(saved(whole), tmp_path / "run")
    assert_identical(tmp_path / "run", whole)
    treadle.train(plain, tmp_path / "late", stop_at=5)
    with pytest.raises(InputError, match="step 5 would have been in another stage"):
        treadle.train(saved(whole), tmp_path / "late")


def test_a_longer_run_goes_back_to_before_a_stage_that_moves(tmp_path):
    stages = [{"from": 0.5, "weights": {"code": 0}, "seq_len": 16}]
    short = mixed(tmp_path, {"stages": stages, "schedule.name": "constant", "train.steps": 6})
    long = short.with_overrides(["train.steps=10"])
    for recipe, name in ((short, "run"), (long, "run"), (long, "fresh")):
        treadle.train(recipe, tmp_path / name)
    assert_identical(tmp_path / "run", tmp_path / "fresh")


def test_changes_on_resume_are_recorded_and_the_saved_recipe_repeats_the_run(tmp_path, cli):
    run, first = tmp_path / "run", mixed(tmp_path, {"stages": STAGES})
    third = {"path": str(write_jsonl(tmp_path / "new.jsonl", numbered(90, "new"))), "weight": 3}
    second = first.with_overrides({"data.sources.text.weight": 5})
    last = first.with_overrides(
        {"data.sources": {"code": first.to_dict()["data"]["sources"]["code"], "new": third}}
    )
    for recipe, stop_at in ((first, 2), (second, 3), (second, 4), (first, 8), (last, None)):
        result = treadle.train(recipe, run, stop_at=stop_at)
    assert [(s.from_step, s.weights) for s in saved(run).stages if s.recorded] == [
        (3, {"text": 5}),
        (5, {"text": 1}),
        (9, {"text": 0, "new": 3}),
    ]
    assert treadle.train(last, run) == treadle.train(saved(run), run) == result
    treadle.train(saved(run), tmp_path / "again", stop_at=6)
    treadle.train(saved(run), tmp_path / "again")
    assert_identical(run, tmp_path / "again")
    (tmp_path / "corpus.jsonl").unlink()
    assert "--- row 51: " in cli("rows", run, 12).out


def test_an_override_of_the_saved_recipe_counts_each_time(tmp_path):
    run = tmp_path / "run"
    treadle.train(mixed(tmp_path, {"train.steps": 6}), run, stop_at=1)
    for weight, stop_at in ((7, 2), (7, 3), (0, None)):
        treadle.train(
            saved(run).with_overrides({"data.sources.code.weight": weight}), run, stop_at=stop_at
        )
    records = [(stage.from_step, stage.weights) for stage in saved(run).stages]
    assert records == [(2, {"code": 7}), (4, {"code": 0})]
    assert len(set(metrics(run, "epochs/code")[2:])) == 1
    treadle.train(saved(run), tmp_path / "again")
    assert_identical(run, tmp_path / "again")


def test_stages_that_restate_the_recipe_leave_the_run_as_it_is(tmp_path):
    plain = mixed(tmp_path, {"train.steps": 4})
    stages = [{"from": 0, "batch_size": 4}, {"from": 0.5, "seq_len": 32, "weights": {"code": 1}}]
    treadle.train(plain, tmp_path / "plain")
    treadle.train(plain.with_overrides({"train.batch_size": 9, "stages": stages}), tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize("length", [{"train.steps": 8}, {"train.epochs": 0.03}])
def test_a_mixture_by_size_that_gets_weights_is_recorded(tmp_path, length):
    weighted = mixed(tmp_path, length | {"schedule.name": "constant"})
    by_size = weighted.with_overrides({f"data.sources.{n}.weight": None for n in ("text", "code")})
    treadle.train(by_size, tmp_path / "run", stop_at=2)
    changed = weighted.with_overrides(["data.sources.code.weight=0"])
    result = treadle.train(changed, tmp_path / "run")
    assert treadle.train(changed, tmp_path / "run") == result
    treadle.train(saved(tmp_path / "run"), tmp_path / "again")
    assert_identical(tmp_path / "run", tmp_path / "again")


def test_a_weight_that_a_stage_has_replaced_cannot_change(tmp_path):
    recipe = mixed(tmp_path, {"stages": [{"from_step": 2, "weights": {"code": 3}}]})
    treadle.train(recipe, tmp_path / "run", stop_at=2)
    with pytest.raises(InputError, match="a stage has replaced it"):
        treadle.train(recipe.with_overrides(["data.sources.code.weight=2"]), tmp_path / "run")


@pytest.mark.parametrize("budget", [3000, 54_321, 10**6, 10**12])
def test_a_budget_of_tokens_is_met_within_a_step(tmp_path, budget):
    planned = plan(mixed(tmp_path, {"stages": STAGES, "train.tokens": budget}))
    late = planned.steps - planned.steps * 7 // 10
    assert planned.tokens == 4 * 128 + (planned.steps - late - 4) * 192 + late * 240
    assert abs(planned.tokens - budget) <= 120


def test_an_epoch_is_an_epoch_under_any_sizes(tmp_path):
    stages = [{"from": 0.5, "seq_len": 128, "batch_size": 2}]
    prepared = preflight(tiny_recipe(tmp_path, {"stages": stages, "train.epochs": 2}))
    tokens = Stages(prepared.recipe, prepared.steps).tokens(prepared.steps)
    assert 0 <= tokens - 2 * prepared.corpus.tokens["text"] < 256 + 64


def test_the_time_left_counts_the_larger_steps_to_come(tmp_path, capsys):
    changes = {"train.steps": 20, "stages": [{"from_step": 11, "batch_size": 16}]}
    recipe = tiny_recipe(tmp_path, changes | {"model.vocab_size": 300})
    run = RunInfo(
        recipe, RunFolder(tmp_path), recipe.model.shape(), 20, 0, 0, 1, "cpu", "fp32", None
    )
    progress = ProgressSink(run, iter([0.0, 1.0, 10.0]).__next__)
    for step in (1, 10):
        progress.write({"step": step, "loss": 1.0})
    assert re.search(r"\b40 ?s\w* left", capsys.readouterr().err)


def test_an_override_reaches_into_a_stage(tmp_path):
    recipe = mixed(tmp_path, {"stages": STAGES})
    changed = recipe.with_overrides(["stages.1.weights.text=2", "stages.0.from=0.25"])
    assert changed.stages[1].weights == {"code": 8, "text": 2}
    assert (changed.stages[0].from_, changed.stages[0].from_step) == (0.25, None)
    for key in ("stages.2.seq_len", "stages.seq_len", "stages.0"):
        with pytest.raises(RecipeError, match="Cannot set"):
            recipe.with_overrides({key: 8})


@pytest.mark.parametrize(
    ("stages", "others", "message"),
    [
        ([{"from": 0.5, "weights": {"cod": 1}}], {}, "there is no source 'cod'"),
        ([{"from": 100, "seq_len": 8}], {}, "or a step as from_step"),
        ([{"from": 1, "seq_len": 8}], {}, "or a step as from_step"),
        ([{"seq_len": 8}], {}, "give either from or from_step"),
        ([{"from": 0.5}], {}, "give weights, seq_len or batch_size"),
        ([{"from": 0.5, "weights": {"code": 0, "text": 0}}], {}, "every source has weight 0"),
        ([{"from": 0.5, "seq_len": 8}, {"from": 0.2, "seq_len": 9}], {}, "in order"),
        ([{"from": 0.5, "seq_len": 8}, {"from_step": 7, "seq_len": 9}], {}, "leaves no step"),
        ([{"from_step": 13, "seq_len": 8}], {}, "training ends at step 12"),
        ([{"from": 0.5, "batch_size": 3}], {"gossip.workers": 2}, "must divide stages.0"),
        (
            [{"from": 0.5, "weights": {"code": 8}}],
            {"data.sources.text.weight": None, "data.sources.code.weight": None},
            "mix by size",
        ),
    ],
)
def test_nonsense_is_refused_before_any_work(tmp_path, stages, others, message):
    with pytest.raises(RecipeError, match=message):
        treadle.train(mixed(tmp_path, {"stages": stages} | others), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_examples_keep_their_length(tmp_path):
    write_csv(tmp_path / "sums.csv", sums(40))
    examples = {"path": str(tmp_path / "sums.csv"), "weight": 1}
    recipe = mixed(tmp_path, {"data.sources.code": examples, "data.seq_len": 64})
    for stage, message in (
        ({"seq_len": 16}, "the examples of 'code' may have"),
        ({"seq_len": 128, "weights": {"text": 0}}, "reads only examples"),
    ):
        with pytest.raises(RecipeError, match=message):
            preflight(recipe.with_overrides({"stages": [{"from": 0.5} | stage]}))
    longer = recipe.with_overrides({"stages": [{"from": 0.5, "seq_len": 128}], "train.steps": 4})
    assert treadle.train(longer, tmp_path / "run").status == "finished"

import numpy as np
import pytest

from support.imports import OLMO, imported
from support.pairs import post_recipe
from support.questions import QWEN_STYLE, write_jsonl, write_model
from support.runs import metrics
from support.tiny import tiny_recipe
from treadle import train
from treadle.data.repetition import is_repetitive
from treadle.errors import InputError
from treadle.recipe.data import InstanceFilter
from treadle.run_folder import RunFolder


def near_misses(count):
    """Rows with a repeated piece that is a little too short, or just long enough."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        least, copies, period = (int(rng.integers(*span)) for span in ((1, 4), (3, 9), (1, 9)))
        rule = InstanceFilter(min_period=least, max_period=least + 4, max_count=copies)
        run = np.resize(rng.integers(6, size=period), period * copies + rng.integers(-2, 2))
        before, after = (rng.integers(6, size=rng.integers(12)) for _ in range(2))
        yield np.concatenate([before, run, after]), rule


def test_a_row_is_repetitive_if_it_holds_that_many_copies_in_a_row():
    verdicts = []
    for tokens, rule in near_misses(1000):
        text, periods = "".join(map(str, tokens)), range(rule.min_period, rule.max_period + 1)
        pieces = (text[at : at + n] for n in periods for at in range(len(text) - n + 1))
        verdicts.append(any(piece * rule.max_count in text for piece in pieces))
        assert is_repetitive(tokens, rule) == verdicts[-1]
    assert 300 < sum(verdicts) < 700


def test_what_a_filtered_row_holds_does_not_reach_the_weights(tmp_path):
    def losses(letters, rule):
        run = tmp_path / f"{letters}-{bool(rule)}"
        np.save(tmp_path / f"{letters}.npy", np.resize(list(letters.encode()), 999).astype("u2"))
        settings = {"data.sources.text.weight": 1, "data.instance_filter": rule}
        settings |= {"data.sources.loops": {"path": str(tmp_path / f"{letters}.npy"), "weight": 1}}
        train(tiny_recipe(tmp_path, settings | {"data.validation_fraction": 0}), run)
        return metrics(run, "loss"), metrics(run, "filtered_rows")

    (one, shares), (other, _) = (losses(letters, {"max_count": 8}) for letters in ("xy", "qrs"))
    assert one == other
    assert np.isfinite(one).all()
    assert 0.3 < np.mean(shares) < 0.7
    unfiltered, shares = losses("xy", None)
    assert (unfiltered != one, shares) == (True, [])


def test_a_step_whose_rows_are_all_filtered_does_no_harm(tmp_path):
    np.save(tmp_path / "loop.npy", np.resize([1, 2], 999).astype("u2"))
    settings = {"data.sources.text.path": str(tmp_path / "loop.npy"), "train.steps": 3}
    settings |= {"data.instance_filter.max_count": 3, "data.validation_fraction": 0}
    assert train(tiny_recipe(tmp_path, settings), tmp_path / "run").status == "finished"
    assert metrics(tmp_path / "run", "filtered_rows") == [1, 1, 1]
    assert metrics(tmp_path / "run", "grad_norm") == [0, 0, 0]


def test_a_student_does_not_answer_a_filtered_row(tmp_path):
    model = write_model(tmp_path / "model", QWEN_STYLE)
    write_jsonl(tmp_path / "rows.jsonl", [{"question": n, "answer": "a" * 9} for n in "12345"])
    objective = {"name": "distill", "teacher": str(model), "own_answers": 1, "max_tokens": 4}
    recipe = post_recipe(model, tmp_path / "rows.jsonl", objective)
    train(recipe.with_overrides({"data.instance_filter.max_count": 8}), tmp_path / "run")
    assert metrics(tmp_path / "run", "filtered_rows") == [1]
    assert metrics(tmp_path / "run", "grad_norm") == [0]
    rollouts = RunFolder(tmp_path / "run").rollouts(1)
    assert not (rollouts.exists() and rollouts.read_text())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, None),
        ({}, InstanceFilter(min_period=1, max_period=13, max_count=32)),
        (
            {"repetition_min_period": 2, "repetition_max_period": 5, "repetition_max_count": 2},
            InstanceFilter(min_period=2, max_period=5, max_count=3),
        ),
    ],
)
def test_olmos_filter_is_imported(tmp_path, given, expected):
    assert (
        imported(tmp_path, OLMO, {"data.instance_filter": given}).data.instance_filter == expected
    )


@pytest.mark.parametrize(
    "changes", [{"data.instance_filter.min_period": 14}, {"objective.name": "grpo"}]
)
def test_a_filter_that_could_not_act_is_refused(tmp_path, changes):
    with pytest.raises(InputError, match="instance_filter"):
        tiny_recipe(tmp_path, {"data.instance_filter": {}, **changes})

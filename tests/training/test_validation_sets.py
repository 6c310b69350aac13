"""Named validation sets, against runs that have each of them alone."""

import json

import pytest
import yaml

import treadle
from support.questions import sums, write_csv
from support.runs import metrics
from support.tiny import tiny_recipe, write_corpus
from treadle.planning.preflight import preflight


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    write_corpus(root / "alike.jsonl", documents=30, seed=1)
    (root / "other.txt").write_text("".join(f"{n}+{n * n}=?;" for n in range(40)))
    return root


def recipe_with(root, changes=None):
    sets = {"alike": str(root / "alike.jsonl"), "other": str(root / "other.txt")}
    values = {"data.validation_sets": sets, "eval.every": 2, "eval.max_rows": 6}
    return tiny_recipe(root, values | (changes or {}))


def test_each_set_is_scored_as_if_it_were_alone_and_all_count_alike(root, tmp_path):
    both = treadle.train(recipe_with(root, {"logging.report": True}), tmp_path / "both")
    alone = {}
    for name, file in (("alike", "alike.jsonl"), ("other", "other.txt")):
        recipe = recipe_with(root, {"data.validation": str(root / file)})
        alone[name] = treadle.train(recipe, tmp_path / name)
        curve = metrics(tmp_path / name, "val_loss")
        assert metrics(tmp_path / "both", f"val_loss/{name}") == curve
        assert both.val_losses[name] == alone[name].val_loss != curve[-1]
    for key in ("val_loss", "val_bits_per_byte"):
        mean = sum(getattr(result, key) for result in alone.values()) / 2
        assert getattr(both, key) == pytest.approx(mean)
    report = (tmp_path / "both/report.html").read_text()
    assert "Validation sets" in report
    assert f"{both.val_losses['other']:.4g}" in report


def test_the_best_model_is_chosen_by_the_named_set_also_after_a_change(root, tmp_path):
    def best_by(name, out, **options):
        changes = {"train.final_model": "best", "eval.best_by": name, "optimizer.lr": 0.03}
        recipe = recipe_with(root, changes)
        return treadle.train(recipe, tmp_path / out, **options)

    chosen = {}
    for name in ("alike", "other"):
        chosen[name] = best_by(name, name).model_step
        curve = metrics(tmp_path / name, f"val_loss/{name}")
        assert chosen[name] == 2 * (1 + curve.index(min(curve)))
    assert chosen["other"] < chosen["alike"]
    best_by("alike", "changed", stop_at=chosen["other"])
    assert best_by("other", "changed").model_step == chosen["other"]


def test_no_set_is_trained_on(root, tmp_path):
    lines = write_corpus(tmp_path / "corpus.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "some.jsonl").write_text("".join(lines[:100]))
    write_csv(tmp_path / "sums.csv", sums(40))
    write_csv(tmp_path / "few.csv", sums(40)[:5])
    changes = {
        "data.seq_len": 64,
        "data.sources.sums": str(tmp_path / "sums.csv"),
        "data.validation_sets": {"a": str(tmp_path / "some.jsonl"), "b": str(tmp_path / "few.csv")},
    }
    corpus = preflight(tiny_recipe(tmp_path, changes)).corpus
    assert list(corpus.validation) == ["a", "b"]
    assert len(corpus.sources["sums"]) == 35
    assert corpus.tokens["text"] == sum(len(json.loads(line)["text"]) + 1 for line in lines[100:])


def test_a_campaign_ranks_by_a_named_set(root, tmp_path, cli):
    (tmp_path / "recipe.yaml").write_text(recipe_with(root).to_yaml())
    grid = {"optimizer.lr": [1e-4, 1e-2]}
    campaign = {"recipe": "recipe.yaml", "grid": grid, "metric": "val_loss/other"}
    (tmp_path / "campaign.yaml").write_text(yaml.safe_dump(campaign))
    ran = cli("campaign", "run", tmp_path / "campaign.yaml", "--out", tmp_path / "out", "--json")
    results = [json.loads(p.read_text()) for p in (tmp_path / "out").glob("runs/*/result.json")]
    lowest = min(result["val_losses"]["other"] for result in results)
    assert len(results) == 2
    assert str(lowest) in json.dumps(ran.json)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.validation_sets.other.weight": 2}, "validation_sets.other.weight has no effect"),
        ({"data.validation_sets.other.path": "/gone"}, "data.validation_sets.other: "),
        ({"eval.best_by": "other"}, "eval.best_by has no effect"),
        ({"eval.best_by": "web", "checkpoint.keep_best": 1}, "choose one of alike, other"),
    ],
)
def test_bad_input_is_refused(root, changes, message):
    with pytest.raises(treadle.InputError, match=message):
        preflight(recipe_with(root, changes))

"""The five reference jobs, read in place. The expected figures are their authors'."""

import csv
import json

import pytest

from support.imports import ORIGINALS, PASTES, original
from support.paths import reference
from treadle.errors import InputError
from treadle.importers.detect import read_recipe
from treadle.mixture.definition import Search
from treadle.recipe.overrides import flatten
from treadle.recipe.schema import Recipe, is_under
from treadle.recipe.yaml_files import read_yaml

SINGLE_RUNS = ("continued", "qa", "low-bit")


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(hub_id, *_):
        raise InputError(f"{hub_id} is gated")

    monkeypatch.setattr("treadle.formats.find.snapshot", refuse)


@pytest.mark.usefixtures("no_hub")
@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("continued", {"parameters": 8_030_261_248, "tokens_per_step": 8_388_608, "steps": 10**6}),
        ("low-bit", {"parameters": 1_149_261_568, "tokens_per_step": 2_097_152, "steps": 150_000}),
        ("qa", {"parameters": 8_030_261_248, "steps": 1000}),
    ],
)
def test_plan_needs_no_data_tokenizer_or_model(cli, job, expected):
    plan = cli("plan", original(job), "--json").json
    assert {key: plan[key] for key in expected} == expected


@pytest.mark.parametrize("job", SINGLE_RUNS)
def test_the_written_recipe_is_the_one_that_train_would_use(cli, tmp_path, job):
    assert cli("import", original(job), "--out", tmp_path / "r.yaml").code == 0
    assert Recipe.load(tmp_path / "r.yaml") == read_recipe(original(job))
    assert len((tmp_path / "r.yaml").read_text().splitlines()) < 80


@pytest.mark.parametrize("job", ORIGINALS)
def test_every_key_is_accounted_for(cli, tmp_path, job):
    keys = cli("import", original(job), "--out", tmp_path, "--json").json["keys"]
    path = original(job)
    values = read_yaml(path) if path.suffix == ".yaml" else json.loads(path.read_text())
    if job == "campaign":
        values["runs"] = None
        assert sum("definition.base" in one["key"] for one in keys) > 100
    named = [one["key"] for one in keys]
    leaves = flatten(values[0] if job == "search" else values)
    assert [key for key in leaves if not is_under(key, named)] == []
    assert len(set(named)) == len(named)
    assert {one["status"] for one in keys} == {"translated", "no_effect"}
    assert all(one["detail"] for one in keys)


@pytest.mark.parametrize(
    ("job", "phrases"),
    [
        ("continued", ["configured but inactive", "512 devices", "shares of the tokens"]),
        ("qa", ["number of devices", "model's shape", "trust_remote_code is not honoured"]),
        ("low-bit", ["beyond the tokenizer's", "loss divisor", "own proposal", "310 files"]),
        ("search", ["torch_dist", "shape the list does not state"]),
        ("campaign", ["does not state its policy"]),
    ],
)
def test_traps_are_reported_and_commented(cli, tmp_path, job, phrases):
    printed = cli("import", original(job), "--out", tmp_path).out
    written = " ".join(next(tmp_path.glob("*.yaml")).read_text().replace("#", "").split())
    assert [phrase for phrase in phrases if phrase not in printed] == []
    assert [phrase for phrase in phrases if phrase not in written and "trust" not in phrase] == []


def test_continued_pretraining_keeps_its_features():
    recipe = read_recipe(original("continued"))
    weights = [source.weight for source in recipe.data.sources.values()]
    assert weights == [94.4, 27, 0.3, 0.4, 0.7, 1, 10, 55]
    assert (recipe.model.shape().rope_scaling, recipe.model.rope_theta) == (None, 500_000)
    assert (recipe.data.document_masking, recipe.data.bos, recipe.data.eos) == (True, True, True)
    assert (recipe.float8.recipe, recipe.float8.power_of_two_scales) == (
        "rowwise_with_gw_hp",
        False,
    )
    assert "norms" in recipe.optimizer.decayed
    assert recipe.train.steps // recipe.checkpoint.keep_every == 125
    assert (len(recipe.eval.tasks), recipe.eval.separate) == (4, True)


def test_low_bit_decays_the_published_number_of_parameters():
    recipe = read_recipe(original("low-bit"))
    shape = recipe.model.shape()
    kinds = {
        "matrices": shape.layers * (shape.blocks()[0].parameters - 2 * shape.width),
        "head": shape.vocab_size * shape.width,
    }
    assert sum(kinds[kind] for kind in recipe.optimizer.decayed) == 1_059_028_992
    assert (recipe.quantize.levels, recipe.quantize.fused, recipe.data.eos_id) == (17, True, 50277)
    assert (recipe.optimizer.eps, recipe.train.z_loss) == (1e-5, 0)


def test_the_collapsed_yaml_has_one_reading():
    moves = ["relocate=data/slimpajama/train=/d", "relocate=data/tokenizer=/t"]
    pasted = ["relocate=../slimp/train/all_combined/=/d", "relocate=../spectra_tokenizer=/t"]
    clean = read_recipe(original("low-bit"), moves)
    assert read_recipe(reference("jobs/low-bit-pretraining/config-pasted.txt"), pasted) == clean


@pytest.mark.parametrize("job", SINGLE_RUNS)
@pytest.mark.parametrize("paste", ["spaces for line breaks", "bars without indentation"])
def test_pasted_originals(tmp_path, job, paste):
    text = original(job).read_text()
    (tmp_path / "clean").write_text(text)
    (tmp_path / "pasted").write_text(PASTES[paste](text))
    assert read_recipe(tmp_path / "pasted") == read_recipe(tmp_path / "clean")


@pytest.mark.parametrize("name", ["candidates.json", "candidates-pasted.txt"])
def test_the_search_has_the_candidates(cli, tmp_path, name):
    file = reference(f"jobs/mixture-search/{name}")
    (output,) = cli("import", file, "--out", tmp_path / "s.yaml", "--json").json["outputs"]
    assert (output["rows"], output["tokens"]) == (64, 2_023_424_000)
    search = Search.load(tmp_path / "s.yaml")
    proxy = search.proxy_recipe()
    assert proxy.train.steps * proxy.train.batch_size * proxy.data.seq_len == 2_023_424_000
    assert (search.budget, search.rounds[0]) == (10**11, 64)
    assert proxy.model.from_.endswith("megatron_converted_te_compat")
    records = json.loads(original("search").read_text())
    with open(search.candidates, newline="") as table:  # noqa: PTH123
        rows = list(csv.DictReader(table))
    assert [row.pop("name") for row in rows] == [record["candidate_id"] for record in records]
    assert list(rows[0]) == list(proxy.data.sources)
    assert [{name[8:]: float(share) for name, share in row.items()} for row in rows] == [
        record["mixture_ratio"] for record in records
    ]


def test_the_campaigns_replay_to_the_recorded_winners(cli, tmp_path):
    recorded = {
        "sync": [(0.004, 0.98)] * 2 + [(0.003, 0.999)] * 3,
        "awc8": [(0.006, 0.999)] * 2 + [(0.003, 0.999)] * 3,
    }
    losses = {
        "sync": [3.556699, 3.452800, 3.374770, 3.339164, 3.317091],
        "awc8": [3.593128, 3.476282, 3.395320, 3.356347, 3.332262],
    }
    outputs = cli("import", original("campaign"), "--out", tmp_path, "--json").json["outputs"]
    tokens = 0
    for output, name, published in zip(outputs, recorded, ("sync", "gossip"), strict=True):
        replay = cli("campaign", "replay", output["path"], output["table"], "--json").json
        assert [tuple(one["settings"].values()) for one in replay["winners"]] == [
            (lr, 0.95, beta2) for lr, beta2 in recorded[name]
        ]
        assert [round(one["val_loss"], 6) for one in replay["winners"]] == losses[name]
        table = reference(f"jobs/tuning-campaign/runs-{published}.csv").read_text().split()
        assert sorted((tmp_path / f"{name}.csv").read_text().split()) == sorted(table)
        tokens += replay["tokens"]
    assert tokens == 399_398_141_952

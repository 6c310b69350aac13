"""The five jobs under examples/, at both sizes."""

import runpy
import shutil

import pytest

from support.imports import offline_wandb, original
from support.paths import ROOT
from support.questions import LLAMA_STYLE, write_model
from treadle.campaign.grid.definition import Campaign
from treadle.cli.main import main
from treadle.mixture.definition import Search
from treadle.planning.resolve import with_shape
from treadle.recipe.schema import Recipe, is_under
from treadle.recipe.yaml_files import dump_yaml, read_yaml

EXAMPLES = ROOT / "examples"
FOLDERS = {
    "continued": "continued-pretraining",
    "qa": "qa-finetuning",
    "low-bit": "low-bit-pretraining",
    "search": "mixture-search",
    "campaign": "tuning-campaign",
}
PLACES = ("model.from", "model.init", "data.sources", "data.validation", "data.test")
SIZES = (
    *("model", "data.seq_len", "data.eos_id", "train.steps", "train.batch_size", "optimizer.lr"),
    "schedule.warmup_steps",
)


def recipe_of(job, path):
    if job == "search":
        return Search.load(path).proxy_recipe()
    return Campaign.load(path).base_recipe() if job == "campaign" else Recipe.load(path)


def settings(recipe, but):
    if recipe.model.vocab_size:
        recipe = with_shape(recipe, recipe.model.shape())
    return {key: value for key, value in recipe.identity().items() if not is_under(key, but)}


@pytest.mark.parametrize("job", FOLDERS)
def test_a_full_example_trains_what_its_original_does(cli, tmp_path, job):
    output = cli("import", original(job), "--out", tmp_path, "--json").json["outputs"][-1]
    full, theirs = (
        recipe_of(job, p) for p in (EXAMPLES / FOLDERS[job] / "full.yaml", output["path"])
    )
    assert settings(full, PLACES) == settings(theirs, PLACES)
    weights = [sorted(s.weight or 0 for s in one.data.sources.values()) for one in (full, theirs)]
    assert weights[0] == weights[1]
    if job == "campaign":
        both = [Campaign.load(p) for p in (EXAMPLES / FOLDERS[job] / "full.yaml", output["path"])]
        assert both[0].model_dump(exclude={"recipe"}) == both[1].model_dump(exclude={"recipe"})


@pytest.mark.parametrize("job", FOLDERS)
def test_a_small_example_differs_only_in_sizes_and_places(job):
    full, small = (recipe_of(job, EXAMPLES / FOLDERS[job] / f"{n}.yaml") for n in ("full", "small"))
    ignored = (*PLACES, *SIZES, "train.tokens_per_parameter")
    assert settings(small, ignored) == settings(full, ignored)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A copy with its data, and a base model that has hardly trained."""
    folder = tmp_path_factory.mktemp("copy") / "examples"
    shutil.copytree(EXAMPLES, folder, ignore=shutil.ignore_patterns("data"))
    runpy.run_path(str(folder / "prepare.py"))["prepare"](folder / "data")
    brief = ["train.steps=2", "logging={samples: 0, report: false}"]
    assert main(["train", f"{folder}/base.yaml", *brief, "--out", f"{folder}/data/base"]) == 0
    return folder


@pytest.mark.external
@pytest.mark.parametrize("job", ["continued", "qa", "low-bit"])
def test_small_runs(cli, examples, tmp_path, monkeypatch, job):
    """The compiler and the separate process have their test with the original."""
    brief = {
        "continued": ["train.compile=false", "eval.separate=false"],
        "qa": [f"model.from={write_model(tmp_path / 'model', LLAMA_STYLE)}"],
    }
    file = examples / FOLDERS[job] / "small.yaml"
    overrides = ["train.steps=3", "logging.samples=0", *brief.get(job, [])]
    with offline_wandb(monkeypatch, tmp_path):
        result = cli("train", file, *overrides, "--out", tmp_path / "run", "--json").json
    assert (result["status"], result["steps"]) == ("finished", 3)


@pytest.mark.acceptance
def test_small_search(cli, examples, tmp_path):
    values = read_yaml(examples / "mixture-search" / "small.yaml")
    values["recipe"]["train"]["steps"] = 2
    values["targets"]["modules"]["task"] = {"name": "simpleqa_wiki_nll", "limit": 2} | {
        "path": values["targets"]["modules"]["task"].partition("=")[2]
    }
    file = examples / "mixture-search" / "brief.yaml"
    file.write_text(dump_yaml(values | {"rounds": [5], "confirm": {"seeds": [1, 2]}}))
    result = cli("mix", "search", file, "--out", tmp_path / "search", "--json").json
    assert list(result["best"]) == list(values["recipe"]["data"]["sources"])


@pytest.mark.external
def test_small_campaign(cli, examples, tmp_path):
    brief = ["horizons.steps=[12]", "seeds=[42]", "grid.optimizer.lr=[1e-2]", "jobs=1"]
    file = examples / "tuning-campaign" / "small.yaml"
    assert cli("campaign", "run", file, *brief, "--out", tmp_path / "c", "--json").json["runs"] == 2

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.awkward import FOLDER, assert_stays_text
from support.campaigns import tiny_campaign
from support.corpora import write_domains, write_jsonl
from support.megatron import indexed_dataset
from support.searches import ALPHABETS, documents, write_search
from treadle.campaign.trials.runner import Runner
from treadle.campaign.trials.trial import TrialResult
from treadle.mixture import analysis
from treadle.mixture.definition import Search, Target
from treadle.mixture.preparation import set_up
from treadle.mixture.targets import costs
from treadle.planning.preflight import preflight
from treadle.recipe.schema import Recipe
from treadle.recipe.yaml_files import read_yaml


def test_a_whole_search_which_is_interrupted_and_loses_a_proxy(cli, tmp_path, monkeypatch):
    steady = {"train.batch_size": 64, "train.steps": 12}  # Small batches drown the gain in noise.
    file, out, run = write_search(tmp_path, steady, rounds=[16, 2, 4]), tmp_path / "out", Runner.run

    def troubled(runner, trials):
        if trials[0].name == "round2-1":
            raise KeyboardInterrupt
        lost = TrialResult("failed", runner.folder.run("round1-03"), None, "a node died")
        results = run(runner, [trial for trial in trials if trial.name != "round1-03"])
        return results | {"round1-03": lost}

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", troubled)
        assert cli("mix", "search", file, "--out", out).code == 75
    assert "Done" not in cli("campaign", "status", out).out
    second = cli("mix", "search", file, "--out", out, "--json")
    result = second.json
    assert "round1-01: finished" not in second.err
    assert result["rounds"][0]["left_out"] == {"round1-03": "failed: a node died"}
    assert result["runs"] == 21

    assert [one["outcome"] for one in result["verdict"]["against"].values()] == ["better"] * 2
    assert result["best"]["low"] + result["best"]["v1.<script>"] > 0.75
    assert sum(result["tokens"].values()) == 100_000
    for source in result["sources"]:
        assert source["tokens"] <= 4 * source["pool_tokens"]
        assert source["delivered"] == pytest.approx(source["weight"], abs=0.05)

    halves = {
        run.name[:5]: {task.half for task in Recipe.load(run / "recipe.yaml").eval.tasks}
        for run in (out / "runs").iterdir()
    }
    assert halves == {"round": {"first"}} | {n: {"second"} for n in ("chose", "natur", "unifo")}

    block = read_yaml(out / "sources.yaml")
    sources = Recipe.from_dict({"model": {"width": 64, "layers": 1}, **block}).data.sources
    assert {name: spec.weight for name, spec in sources.items()} == pytest.approx(result["best"])
    words = shlex.split((out / "data-path.txt").read_text())
    assert [float(word) * 100_000 for word in words[::2]] == pytest.approx(
        [tokens for tokens in result["tokens"].values() if tokens]
    )
    for prefix in words[1::2]:
        assert Path(f"{prefix}.idx").read_bytes().startswith(b"MMIDIDX")
    assert_stays_text(out)
    tables = ("--mixtures", out / "mixtures.csv", "--scores", out / "scores.csv")
    assert list(cli("mix", "fit", *tables, "--json").json["best"]) == list(ALPHABETS)

    again = cli("mix", "search", file, "--out", out, "--json")
    assert again.json == result
    assert "already done" in again.err
    assert (
        "another seed"
        in cli("mix", "search", write_search(tmp_path, steady, seed=5), "--out", out).err
    )
    assert cli("campaign", "audit", out).code == 0
    assert "Done" in cli("campaign", "status", out).out
    assert (
        "holds a mixture search"
        in cli("campaign", "run", tiny_campaign(tmp_path), "--out", out).err
    )


def test_a_chosen_mixture_that_loses_is_not_handed_out(cli, tmp_path, monkeypatch):
    def useless(predictor, mixtures, caps, rng):
        return np.array([0, 0, 0.4, 0.6])  # None of the targets' alphabets.

    monkeypatch.setattr(analysis, "choose_mixture", useless)
    file, out = write_search(tmp_path, rounds=[5], budget="10K"), tmp_path / "out"
    result = cli("mix", "search", file, "--out", out, "--json").json
    assert result["verdict"]["against"]["uniform"]["outcome"] == "worse"
    assert (result["winner"], set(result["best"].values())) == ("uniform", {0.25})
    sources = read_yaml(out / "sources.yaml")["data"]["sources"]
    assert {source["weight"] for source in sources.values()} == {0.25}
    assert set(result["tokens"].values()) == {2500}


@pytest.mark.parametrize("recipe", [{}, {"defaults": 1}])
def test_no_proxy_trains_on_a_targets_documents(tmp_path, recipe):
    leaked = documents("=SUM(A1)", 3, 0)
    write_jsonl(tmp_path / "leaked.jsonl", leaked[:2])
    setup = set_up(Search.load(write_search(tmp_path, recipe, targets={"leaked": "leaked.jsonl"})))
    for trained_with in (setup.proxy, setup.judge):
        source = preflight(trained_with).corpus.sources["=SUM(A1)"]
        ids = np.concatenate([source.row(n).tokens for n in range(len(source))])
        trained = bytes(ids[ids < 256].tolist()).decode()
        assert [text in trained for text in leaked] == [False, False, True]


def test_a_dry_run_finds_a_leak_and_reads_given_candidates(cli, tmp_path):
    write_jsonl(tmp_path / "leaked.jsonl", documents("=SUM(A1)", 2, 0) + documents("low", 2, 7))
    with (tmp_path / "first.csv").open("w") as file:
        csv.writer(file).writerows([["id", *ALPHABETS], *([f"n{k}", k, 1, 0, 1] for k in range(6))])
    targets = {"clean": "low.jsonl", "leaked": "leaked.jsonl"}
    file = write_search(tmp_path, targets=targets, candidates="first.csv")
    file.write_text(file.read_text().replace('"seq_len": 32', '"seq_len": 128'))
    outcome = cli("mix", "search", file, "--dry-run", "--slurm", "--json")
    result = outcome.json
    assert result["overlap"]["found_anywhere"] == pytest.approx(
        {"clean": 0, "leaked": 0.5}, abs=0.1
    )
    assert "'leaked' is also in the pool, most of all in '=SUM(A1)'" in outcome.err
    assert list(result["candidates"]["n2"]["tokens"].values()) == [50_000, 25_000, 0, 25_000]
    assert (result["runs"], result["tokens"]) == (14, 14 * 20 * 8 * 128)
    assert "#SBATCH" in result["script"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget": "1B"}, "raise max_epochs"),
        ({"round": [8]}, "Did you mean 'rounds'?"),
        ({"rounds": [2]}, "at least 5"),
        ({"targets": {"a": "absent.txt"}}, "absent.txt matches no file"),
        ({"targets": {"a": {"text": "low.jsonl", "metric": "acc"}}}, "targets.a"),
        ({"candidates": [{"name": "n1", "weights": {"lo": 1}}]}, "n1 has a weight for 'lo'"),
        ({"confirm": {"overrides": {"model.wide": 2}}}, "confirm.overrides: model.wide"),
        ({"confirm": {"overrides": {"data.sources.low.weight": 2}}}, "the search decides"),
    ],
)
def test_mistakes_are_refused_before_any_training(cli, tmp_path, changes, message):
    outcome = cli("mix", "search", write_search(tmp_path, **changes), "--out", tmp_path / "out")
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "out").exists()


def test_accuracies_count_as_error_rates():
    targets = {
        "a": Target(task="hellaswag"),
        "b": Target(task="nq", metric="f1"),
        "c": Target(text="c"),
    }
    scores = {"a": {"acc": 0.3, "acc_norm": 0.4}, "b": {"f1": 0.25}, "c": {"loss": 2.5}}
    assert costs(targets, scores) == [0.6, 0.75, 2.5]


@pytest.mark.external
@pytest.mark.parametrize("place", ["here", "slurm"])
def test_from_a_base_model_with_a_benchmark(cli, tmp_path, request, place):
    cluster = request.getfixturevalue("slurm_cluster") if place == "slurm" else None
    tmp_path /= FOLDER
    recipe = json.loads(write_search(tmp_path).read_text())["recipe"]
    (tmp_path / "base.yaml").write_text(json.dumps(recipe))
    assert cli("train", tmp_path / "base.yaml", "--out", tmp_path / "base").code == 0
    questions = [{"question": q, "choices": ["abcd", "0123"], "answer": "abcd"} for q in "abcd"]
    write_jsonl(tmp_path / "quiz.jsonl", questions)
    shutil.copy(tmp_path / "up.jsonl", tmp_path / "test.jsonl")
    file = write_search(
        tmp_path,
        recipe=recipe | {"model": {"from": "base/model"}},
        targets={
            "quiz": {"task": "quiz=quiz.jsonl"},
            "text": {"text": "low.jsonl", "verdict": "test.jsonl"},
        },
        rounds=[5],
        predictor="ridge",
        confirm={"seeds": [1, 2], "overrides": {"train.steps": 5}},
    )
    out = tmp_path / "out"
    flags = ("--slurm", "--jobs", 2) if cluster else ()
    earlier_jobs = set(cluster.job_ids() if cluster else ())  # Other tests share the cluster.
    result = cli("mix", "search", file, "--out", out, *flags, "--json").json
    assert len(set(cluster.job_ids() if cluster else out.glob("runs/*")) - earlier_jobs) == 5 + 6
    with indexed_dataset() as megatron:
        from megatron.core.datasets.utils import get_blend_from_list

        prefixes, weights = get_blend_from_list(shlex.split(result["data_path"]))
        assert sum(weights) == pytest.approx(1)
        assert min(weights) > 0
        assert all(len(megatron.IndexedDataset(prefix)[0]) == 201 for prefix in prefixes)
    assert list(result["spearman_by_target"]) == ["quiz", "text"]
    assert_stays_text(out)
    confirmed = Recipe.load(next(out.glob("runs/chosen-*")) / "recipe.yaml")
    assert (confirmed.train.steps, confirmed.eval.tasks[1].path) == (
        5,
        str(tmp_path / "test.jsonl"),
    )


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_six_real_domains_and_a_target_that_blends_two(cli, tmp_path):
    file = write_domains(tmp_path) / "search.yaml"
    result = cli("mix", "search", file, "--out", tmp_path / "out", "--jobs", 2, "--json").json
    print(result["verdict"])
    assert [one["outcome"] for one in result["verdict"]["against"].values()] == ["better"] * 2

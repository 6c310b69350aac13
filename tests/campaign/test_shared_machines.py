"""A driver whose trials run on other hosts, which share its files over NFS and are offline."""

import os
from pathlib import Path

from support.tiny import tiny_recipe
from treadle.campaign.grid.definition import Disk, Execution
from treadle.campaign.trials import attempts, runner
from treadle.campaign.trials.attempts import Attempt, History, saved_step
from treadle.campaign.trials.folder import CampaignFolder, Receipt, read_record
from treadle.campaign.trials.trial import Trial
from treadle.launch.slurm.options import SlurmOptions
from treadle.planning import preflight

COMMIT = "0123456789" * 4


def cache_missing_names(monkeypatch, missing):
    """As an NFS client does (nfs(5), lookupcache): until the folder that holds them is opened."""
    real_stat, real_open = os.stat, os.open

    def look_up(path):
        if not isinstance(path, int) and missing & {Path(path), *Path(path).parents}:
            raise FileNotFoundError(2, "No such file or directory", path)

    def stat(path, **options):
        look_up(path)
        return real_stat(path, **options)

    def open_(path, *arguments, **options):
        look_up(path)
        missing.difference_update([one for one in missing if one.parent == Path(path)])
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(os, "open", open_)


def test_a_finished_trial_is_seen_through_a_cache_of_missing_names(tmp_path, monkeypatch):
    folder, history = CampaignFolder(tmp_path), History([Attempt("slurm", 0, id="7")])
    history.save(folder, "t")
    folder.run("t").checkpoint(4).mkdir(parents=True)
    folder.write_receipt(Receipt("t", "finished", 1.0, 4, 8, 8, 1.0, {}, None, [4], {}))
    missing = {folder.receipt("t").parent, folder.receipt("t"), folder.run("t").path}
    cache_missing_names(monkeypatch, missing)
    assert not folder.receipt("t").exists()
    assert (history.close(folder, "t").ending, history.failures) == ("finished", 0)
    assert saved_step(folder, "t") == 4


def test_the_hub_is_asked_once_for_all_trials(tmp_path, monkeypatch):
    asked, open_corpus = [], preflight.open_corpus

    def from_the_hub(recipe, tokenizer):
        asked.append(recipe)
        corpus = open_corpus(tiny_recipe(tmp_path), tokenizer)
        corpus.pins["data.sources.text.revision"] = COMMIT
        return corpus

    def run_at_once(job, **_):
        name = job.arguments[-1]
        folder.write_receipt(Receipt(name, "finished", 1.0, 4, 8, 8, 1.0, {}, None, [], {}))
        return type("Submitted", (), {"job_id": "7"})

    folder = CampaignFolder(tmp_path / "out")
    monkeypatch.setattr(preflight, "open_corpus", from_the_hub)
    monkeypatch.setattr(runner, "submit", run_at_once)
    monkeypatch.setattr(runner.Runner, "_pause", lambda *_: None)
    monkeypatch.setattr(attempts, "poll", lambda _: {})
    wanted = [
        Trial(
            f"t{n}",
            tiny_recipe(tmp_path, {"seed": n, "data.sources.text": {"hub": "a/b", "weight": n}}),
        )
        for n in (1, 2, 3)
    ]
    execution = Execution(disk=Disk(reserve_gib=0))
    with runner.open_runner(folder.path, execution, SlurmOptions()) as opened:
        assert {result.status for result in opened.run(wanted).values()} == {"finished"}
    assert len(asked) == 1
    for trial in wanted:
        source = read_record(folder.request(trial.name))["recipe"]["data"]["sources"]["text"]
        assert source["revision"] == COMMIT

"""One small real campaign, and what the commands make of it."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

from support.campaigns import tiny_campaign
from support.tiny import tiny_recipe, write_corpus
from treadle.campaign.grid.definition import Disk, Execution
from treadle.campaign.grid.space import Point
from treadle.campaign.grid.stored_grid import StoredGrid
from treadle.campaign.trials.attempts import Attempt, History
from treadle.campaign.trials.folder import CampaignFolder
from treadle.campaign.trials.runner import open_runner
from treadle.campaign.trials.trial import Trial
from treadle.cli.main import main
from treadle.errors import InputError
from treadle.locks import folder_lock
from treadle.recipe.schema import Recipe
from treadle.training.run import train

GRID = {"gossip": [None, {"workers": 2}], "optimizer.lr": [1e-3, 1e-2, 1e30]}
ORDINARY, WINNER, DIVERGING, GOSSIP = 0, 1, 2, 3
TOKENS_PER_STEP = 4 * 32


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign") / "it's <b>データ"
    folder.mkdir()
    overrides = {"train.max_bad_steps": 1, "train.micro_batch_size": 2}
    file = tiny_campaign(folder, overrides, grid=GRID, seeds=[1, 2], branch_every={"steps": 3})
    assert main(["campaign", "run", str(file), "--out", str(folder / "out")]) == 0
    return file


@pytest.fixture
def folder(trained, tmp_path):
    """A copy that a test may change."""
    return CampaignFolder(shutil.copytree(trained.parent / "out", tmp_path / "a <b>copy"))


def name_of(folder, *point):
    return StoredGrid.load(folder).name(Point(*point))


def weights(run):
    return [path.read_bytes() for path in sorted(run.glob("model/*.safetensors"))]


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_status_counts_what_was_trained(cli, folder):
    status = cli("campaign", "status", folder.path, "--json").json
    assert (status["runs"], status["done"]) == (24, True)
    assert (status["states"]["finished"], status["states"]["diverged"]) == (16, 8)
    diverged = sum(r.tokens for r in folder.read_receipts().values() if r.status == "diverged")
    assert status["tokens"] == 8 * (10 + 20 - 6) * TOKENS_PER_STEP + diverged
    for horizon, winner in enumerate(status["winners"]):
        runs = (folder.run(name_of(folder, WINNER, seed, horizon)) for seed in (1, 2))
        assert winner["settings"] == {"gossip": None, "optimizer.lr": 0.01}
        assert winner["val_loss"] == sum(run.read_result().val_loss for run in runs) / 2


@pytest.mark.parametrize("setting", [ORDINARY, GOSSIP])
def test_a_continued_run_equals_a_fresh_one_bit_for_bit(folder, tmp_path, setting):
    # The worker had trained many other trials before this one.
    name = name_of(folder, setting, 2, 1)
    assert folder.read_receipt(name).parent["step"] == 6
    continued = folder.run(name)
    assert 0 < folder.read_receipt(name).train_seconds < continued.read_result().train_seconds
    fresh = train(Recipe.load(continued.recipe), tmp_path / "fresh")
    assert weights(continued.path) == weights(tmp_path / "fresh") != []
    assert fresh.val_loss == continued.read_result().val_loss
    assert [line["step"] for line in continued.read_metrics()] == list(range(1, 21))


def test_one_worker_trained_everything_after_the_pilot(folder):
    attempts = {name: History.load(folder, name).attempts for name in folder.receipted()}
    assert len({attempt.id for each in attempts.values() for attempt in each}) == 1
    assert min(attempts, key=lambda name: attempts[name][0].started) == name_of(
        folder, WINNER, 1, 0
    )


def test_retention_keeps_winners_and_the_newest_branch_points(folder):
    def kept(*point):
        return folder.run(name_of(folder, *point)).checkpoint_steps()

    assert (kept(ORDINARY, 1, 0), kept(ORDINARY, 1, 1)) == ([], [15])
    assert {6, 10} <= set(kept(WINNER, 1, 0))
    deleted = folder.read_deletions()
    for name, receipt in folder.read_receipts().items():
        assert (
            set(receipt.checkpoint_steps) - set(folder.run(name).checkpoint_steps())
            == deleted[name]
        )


def test_retention_leaves_what_a_user_has_put_there(cli, trained, folder):
    gone, kept = (folder.run(name_of(folder, ORDINARY, 1, horizon)) for horizon in (0, 1))
    shutil.copytree(kept.checkpoint(15), gone.checkpoint(6))
    notes = [gone.checkpoint(6) / "notes.txt", kept.checkpoint(15) / "notes.txt"]
    for path in notes:
        path.write_text("mine")
    fewer = ("policy=race", "race.keep_at_least=1", "race.keep_fraction=0", "retention=contenders")
    dropped = folder.run(name_of(folder, ORDINARY, 2, 1))
    assert cli("campaign", "run", trained, *fewer, "--out", folder.path).code == 0
    assert dropped.checkpoint_steps() == []
    assert all(path.exists() for path in notes)
    assert 15 not in folder.read_deletions()[kept.path.name]


def test_the_same_command_trains_nothing_more(cli, trained, folder):
    before = {name: History.load(folder, name) for name in folder.requested()}
    assert "Done." in cli("campaign", "run", trained, "--out", folder.path).out
    assert {name: History.load(folder, name) for name in folder.requested()} == before


def test_a_new_value_key_and_horizon_reuse_what_is_finished(cli, trained, folder):
    before = folder.read_receipts()
    changes = ("grid.optimizer.lr=[0.01,0.003]", "grid.gossip=null", "grid.optimizer.beta2=0.95")
    more = ("horizons.steps=[10,20,30]", "seeds=1")
    status = cli("campaign", "run", trained, *changes, *more, "--out", folder.path, "--json").json
    after = folder.read_receipts()
    assert status["runs"] == 6
    assert before.items() <= after.items()
    new = sorted(after[name].tokens_trained for name in after.keys() - before.keys())
    assert new == [steps * TOKENS_PER_STEP for steps in (10, 14, 15, 15)]
    assert cli("campaign", "audit", folder.path).code == 0


def test_another_recipe_or_other_data_is_refused(cli, trained, folder):
    outcome = cli("campaign", "run", trained, "train.batch_size=8", "--out", folder.path)
    assert (outcome.code, "train.batch_size=4" in outcome.err) == (2, True)
    corpus = trained.parent / "corpus.jsonl"
    write_corpus(corpus, seed=1)
    try:
        assert "The data has changed" in cli("campaign", "run", trained, "--out", folder.path).err
    finally:
        write_corpus(corpus)


def test_a_second_driver_is_refused(cli, trained, folder):
    with folder_lock(folder.path):
        assert "is in use" in cli("campaign", "run", trained, "--out", folder.path).err


def test_no_run_starts_on_a_full_disk(cli, trained, tmp_path):
    outcome = cli("campaign", "run", trained, "disk.reserve_gib=1e9", "--out", tmp_path / "out")
    assert (outcome.code, "disk.reserve_gib" in outcome.err) == (75, True)
    assert cli("campaign", "status", tmp_path / "out", "--json").json["states"]["waiting"] == 24


@pytest.mark.parametrize(
    "pattern",
    [
        "runs/NAME/model/*.safetensors",
        "runs/NAME/checkpoints/*/*.safetensors",
        "runs/NAME/metrics.jsonl",
        "runs/NAME/result.json",
        "receipts/NAME.json",
    ],
)
def test_audit_names_a_file_with_one_changed_byte(cli, folder, pattern):
    assert cli("campaign", "audit", folder.path, "--json").json["continuations"] == 8
    path = next(folder.path.glob(pattern.replace("NAME", name_of(folder, GOSSIP, 1, 1))))
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)
    outcome = cli("campaign", "audit", folder.path)
    assert (outcome.code, str(path) in outcome.out) == (1, True)


def test_audit_notices_unlogged_deletions_other_data_and_altered_rankings(cli, folder):
    receipt = folder.read_receipt(name_of(folder, ORDINARY, 2, 1))
    folder.write_receipt(replace(receipt, identity=receipt.identity | {"data": "0"}))
    shutil.rmtree(folder.run(name_of(folder, ORDINARY, 1, 1)).checkpoint(15))
    stored = json.loads(folder.rankings.read_text())
    stored["rankings"][1]["val_loss"] -= 1
    folder.rankings.write_text(json.dumps(stored))
    text = cli("campaign", "audit", folder.path).out
    assert "step-15/manifest.json is missing, and no deletion was logged" in text
    assert f"{receipt.name}.json was trained on other data" in text
    assert "at horizon 10, the runs' results give another ranking" in text


def test_status_tells_interrupted_runs_from_failed_ones(cli, folder):
    killed, crashed = name_of(folder, ORDINARY, 1, 1), name_of(folder, ORDINARY, 2, 1)
    for name in (killed, crashed):
        folder.receipt(name).unlink()
        History([Attempt("local", 0, id="1")]).save(folder, name)  # Another process has that id.
    folder.outcome(killed, 1).unlink()
    folder.outcome(crashed, 1).write_text(
        '{"format_version": 1, "status": "failed", "reason": "x"}'
    )
    status = cli("campaign", "status", folder.path, "--json").json
    assert [status["by_run"][name]["state"] for name in (killed, crashed)] == [
        "preempted",
        "failed",
    ]
    assert [winner["horizon"] for winner in status["winners"]] == [10]
    assert cli("campaign", "cancel", folder.path, "--json").json == {"cancelled": []}


def test_the_report_and_its_tables(cli, trained, folder, tmp_path):
    other = CampaignFolder(shutil.copytree(folder.path, tmp_path / "other"))
    for receipt in other.read_receipts().values():
        if receipt.status == "finished":
            other.write_receipt(replace(receipt, val_loss=receipt.val_loss + 0.25))
    assert cli("campaign", "report", folder.path, other.path).code == 0

    page = (folder.path / "report.html").read_text(encoding="utf-8")
    assert "a &lt;b&gt;copy" in page
    assert "<b>" not in page
    assert page.count("<svg") == 6  # Two responses, two heat maps, the curves and their ends.
    pairs = read_csv(folder.path / "comparison.csv")
    assert [pair["pairing"] for pair in pairs].count("same settings") == 16
    assert {round(float(pair["difference"]), 9) for pair in pairs} == {-0.25}
    tokens = read_csv(folder.path / "tokens.csv")
    assert [int(row["saved_by_continuing"]) for row in tokens] == [0, 8 * 6 * TOKENS_PER_STEP]
    replayed = cli("campaign", "replay", trained, folder.path / "runs.csv", "--json").json
    assert replayed["winners"] == cli("campaign", "status", folder.path, "--json").json["winners"]


def test_a_list_of_trials_with_a_failing_pilot(cli, tmp_path):
    execution = Execution(jobs=1, retries=1, disk=Disk(reserve_gib=0))
    trials = [Trial(f"t{seed}", tiny_recipe(tmp_path, {"seed": seed})) for seed in (1, 2)]
    with open_runner(tmp_path / "out", execution) as runner:
        obstacle = runner.folder.run("t1").path
        obstacle.parent.mkdir()
        obstacle.write_text("a file where the run's folder should be")
        results = runner.run(trials)
    assert [result.status for result in results.values()] == ["failed", "waiting"]
    assert "attempt-2.log" in results["t1"].reason
    assert cli("campaign", "status", tmp_path / "out", "--json").json["states"]["failed"] == 1

    obstacle.unlink()
    with open_runner(tmp_path / "out", execution) as runner:
        assert [result.status for result in runner.run(trials).values()] == ["finished"] * 2
        with pytest.raises(InputError, match="with another recipe"):
            runner.run([Trial("t1", trials[1].recipe)])
    assert cli("campaign", "audit", tmp_path / "out", "--json").json["runs"] == 2

import shutil
import subprocess

from support.awkward import FOLDER, NAMES, assert_stays_text
from support.campaigns import tiny_campaign
from support.tiny import write_corpus
from treadle.campaign.trials.folder import CampaignFolder


def test_grid_values_stay_text_and_are_read_back(cli, tmp_path):
    home = tmp_path / FOLDER
    home.mkdir()
    files = [write_corpus(home / f"{name}.jsonl", seed=n).name for n, name in enumerate(NAMES)]
    held_out = {"data.validation": str(write_corpus(home / "held.jsonl", documents=5, seed=9))}
    grid = {"data.sources.text.path": files}
    file = tiny_campaign(home, held_out, grid=grid, horizons={"steps": [4]})
    out = home / "<script> =SUM(A1)"
    status = cli("campaign", "run", file, "--out", out, "--json").json
    assert len({r.identity["data"] for r in CampaignFolder(out).read_receipts().values()}) == 3
    assert status["states"]["finished"] == 3
    assert cli("campaign", "report", out).code == 0
    assert_stays_text(out)
    replayed = cli("campaign", "replay", file, out / "runs.csv", "--json").json
    assert (replayed["runs"], replayed["winners"]) == (3, status["winners"])

    folder = CampaignFolder(out)
    runs = [
        shutil.copytree(folder.run(run).path, tmp_path / "runs" / name)
        for run, name in zip(folder.receipted(), NAMES, strict=True)
    ]
    for name in ("report.html", "runs.csv"):
        assert cli("report", *runs, "--out", tmp_path / name).code == 0
    assert_stays_text(tmp_path)
    assert "campaign report" in cli("report", out).err


def test_a_shell_reads_a_jobs_arguments_as_they_were_given(cli, tmp_path):
    file = tiny_campaign(tmp_path)
    out = tmp_path / FOLDER / "<script> =SUM(A1)"
    typed_gpu = ("--nproc", 1, "--sbatch=--gres=gpu:a100:1", "--account", "$(id)")
    dry = cli("campaign", "run", file, "--out", out, "--slurm", *typed_gpu, "--dry-run", "--json")
    stubs = """cd() { echo "$@"; }; exec() { printf '%s\\n' "$TREADLE_JOB" "$@"; }\n"""
    shell = subprocess.run(
        ["bash"], input=stubs + dry.json["script"], capture_output=True, text=True
    )
    code, job, *arguments = shell.stdout.splitlines()
    assert (shell.stderr, arguments[-4:-1]) == ("", ["campaign", "work", str(out)])
    assert job == str(out / "jobs" / arguments[-1] / "slurm")
    assert code.startswith(str(out))

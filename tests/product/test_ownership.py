"""No command replaces or deletes what treadle did not write there, or what was changed since."""

import os
import shutil
from pathlib import Path

import pytest

from support.campaigns import tiny_campaign
from support.encoders import write_encoder
from support.imports import TRAINING_ARGUMENTS, write_config
from support.questions import sums, write_csv
from support.searches import write_search
from support.stored import ARCHIVES, unpack
from support.tiny import tiny_recipe
from treadle.cli.main import COMMANDS, main
from treadle.ownership import write_output

NAMES = """
.lock .progress/notes answers.csv campaign.json checkpoints/step-1/notes cluster-1.jsonl
clusters.json config.json data-path.txt earlier/steps-12/model/notes evals/step-99.json
held_out.jsonl manifest.json metrics.jsonl mixture.json model/notes model.safetensors out.gguf
probe/step-1.json rankings.csv recipe.yaml recipe-as-given.yaml report.html result.json runs.csv
samples.json shard-00000-00000.bin slurm/job.json slurm/job.sbatch slurm/recipe.yaml sources.yaml
tokenizer/tokenizer_config.json tokenizer.json tokenizer_config.json tokens.csv training.json
winners.csv work/progress.json
""".split()  # noqa: SIM905
SLURM = "--slurm --time 0:10:00"
WRITERS = [
    "demo --out OUT",
    "tokenizer corpus.jsonl --vocab-size 264 --out OUT",
    "prepare corpus.jsonl --tokenizer bytes --out OUT",
    f"prepare corpus.jsonl --tokenizer bytes --out OUT {SLURM}",
    "train tiny.yaml --out OUT",
    "train tiny.yaml --out OUT --nproc 2",
    f"train tiny.yaml --out OUT {SLURM}",
    "finetune run sums.csv --out OUT",
    "study run corpus.jsonl --method repeat --quiz sums.csv --out OUT",
    "eval run --task quiz=sums.csv --per-example OUT/answers.csv",
    "eval run --task quiz=sums.csv --per-example OUT/held_out.jsonl",
    "export run --format hf --out OUT",
    "export run --format gguf --out OUT/out.gguf",
    "import config.yaml --out OUT/recipe.yaml",
    "report run --out OUT/report.html",
    "report run --out OUT/runs.csv",
    "report OUT",
    "campaign run campaign.yaml --out OUT",
    "campaign report stored/campaign --out OUT",
    "ladder run tiny.yaml target.parameters=10M horizons=[1,2] --out OUT",
    "mix search search.yaml --out OUT",
    "mix cluster corpus.jsonl --model ./encoder --clusters 2 --out OUT",
]
READERS = {"doctor", "init", "inspect", "plan", "rows", "generate", "chat"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    recipe = tiny_recipe(folder, {"train.steps": 3, "data.seq_len": 64})
    (folder / "tiny.yaml").write_text(recipe.to_yaml())
    assert main(["train", str(folder / "tiny.yaml"), "--out", str(folder / "run")]) == 0
    write_csv(folder / "sums.csv", sums(12))
    places = {"model_name_or_path": "./run", "train_file": str(folder / "sums.csv")}
    write_config(folder, TRAINING_ARGUMENTS, places | {"report_to": []}, "config.yaml")
    tiny_campaign(folder)
    write_search(folder)
    write_encoder(folder / "encoder")
    unpack(ARCHIVES[0], folder / "stored")
    (folder / "bin").mkdir()
    for program in ("sbatch", "squeue", "scontrol", "sinfo"):  # No job must reach a real cluster.
        (folder / "bin" / program).symlink_to(shutil.which("false"))
    return folder


@pytest.fixture
def run(cli, inputs, tmp_path, monkeypatch):
    """Runs a command line among the inputs, in which OUT stands for `tmp_path`."""
    monkeypatch.chdir(inputs)
    monkeypatch.setenv("PATH", f"{inputs / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return lambda line: cli(*(word.replace("OUT", str(tmp_path)) for word in line.split()))


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"text": "mine", "step": 1}\n')


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(run, command, folder):
    before = contents(folder)
    outcome = run(command)
    assert (outcome.code, str(folder) in outcome.err) == (2, True), outcome.err
    assert contents(folder) == before


def test_every_command_is_tried_or_only_reads():
    assert {command.split()[0] for command in WRITERS} | READERS == set(COMMANDS)


@pytest.mark.parametrize("command", WRITERS)
def test_a_folder_full_of_the_users_files_is_left_as_it_is(run, inputs, tmp_path, command):
    fill(tmp_path, NAMES)
    shutil.copy(inputs / "run/recipe.yaml", tmp_path)
    assert_refused(run, command, tmp_path)


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("tokenizer", "training.json tokenizer_config.json .lock"),
        ("prepare", "manifest.json tokenizer/notes shard-00000-00000.idx .progress/notes"),
        ("train", "model/notes tokenizer/notes report.html metrics.jsonl evals/step-99.json"),
        ("campaign report", "report.html runs.csv"),
        ("mix cluster", "work/progress.json work/grouping.safetensors"),
    ],
)
def test_one_file_is_enough_even_beside_a_runs_recipe(run, inputs, tmp_path, command, names):
    line = next(line for line in WRITERS if line.startswith(command))
    for number, name in enumerate(names.split()):
        fill(folder := tmp_path / str(number), [name])
        if command == "train":
            shutil.copy(inputs / "run/recipe.yaml", folder)
        assert_refused(run, line.replace("OUT", f"OUT/{number}"), folder)


def test_a_job_script_of_the_users_is_not_replaced(run, tmp_path):
    fill(tmp_path, ["slurm/job.sbatch"])
    assert_refused(run, f"train tiny.yaml --out OUT {SLURM}", tmp_path)


def test_a_tokenizer_folder_beside_new_token_files_keeps_its_settings(run, inputs, tmp_path):
    shutil.copytree(inputs / "run/tokenizer", tmp_path / "tokenizer")
    config = tmp_path / "tokenizer/tokenizer_config.json"
    config.write_text(mine := config.read_text().replace("{", '{"mine": 1,', 1))
    assert run("prepare corpus.jsonl --tokenizer OUT/tokenizer --out OUT").code == 0
    assert config.read_text() == mine


@pytest.mark.parametrize(
    "command",
    [
        "report run --out OUT/runs.csv",
        "report run --out OUT/report.html",
        "eval run --task loss=corpus.jsonl --limit 2 --per-example OUT/rows.jsonl",
    ],
)
def test_an_output_is_replaced_until_it_is_changed(run, tmp_path, command):
    assert (run(command).code, run(command).code) == (0, 0)
    (output,) = tmp_path.glob("[!.]*")
    output.write_text(output.read_text() + "My remark")
    assert_refused(run, command, tmp_path)


def test_what_the_user_put_in_a_run_is_kept_and_the_run_finishes(run, tmp_path):
    command = "train tiny.yaml logging.report=true --out OUT"
    assert run(f"{command} --stop-at 2").code == 75
    fill(tmp_path, names := ["model/notes", "report.html"])
    assert run(command).code == 0
    assert (tmp_path / "model/model.safetensors").exists()
    assert all("mine" in (tmp_path / "kept-1" / name).read_text() for name in names)
    fill(tmp_path, ["report.html"])
    assert (run("report OUT").code, run("report OUT").code) == (0, 0)
    assert sorted(path.name for path in tmp_path.glob("kept-*")) == ["kept-1", "kept-2"]


def test_a_run_without_records_or_a_checkpoint_starts_again(run, inputs, tmp_path):
    for name in ("recipe.yaml", "metrics.jsonl", ".lock"):
        shutil.copy(inputs / "run" / name, tmp_path)
    shutil.copytree(inputs / "run/tokenizer", tmp_path / "tokenizer")
    assert run("train tiny.yaml --out OUT").code == 0
    assert not any(tmp_path.glob("kept-*"))


def test_regrouping_keeps_a_cluster_that_was_edited(run, tmp_path):
    command = "mix cluster corpus.jsonl --model ./encoder --out OUT --clusters"
    assert run(f"{command} 2").code == 0
    fill(tmp_path, ["cluster-1.jsonl"])
    assert run(f"{command} 3 --regroup").code == 0
    assert [path.name for path in tmp_path.glob("kept-*/*")] == ["cluster-1.jsonl"]


def test_a_kill_before_the_rename_leaves_the_old_output_replaceable(tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    write_output(path := tmp_path / "table.csv", "old")
    rename = Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: (killed if b == path else rename)(a, b))
    with pytest.raises(KeyboardInterrupt):
        write_output(path, "new")
    monkeypatch.undo()
    write_output(path, "newer")
    assert sorted(os.listdir(tmp_path)) == [".table.csv.treadle", "table.csv"]  # noqa: PTH208

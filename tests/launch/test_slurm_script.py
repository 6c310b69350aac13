import os
import subprocess
import sys

import pytest

from support.awkward import FOLDER
from treadle.errors import InputError
from treadle.launch.frozen_code import freeze_code, frozen_code_path, frozen_command
from treadle.launch.slurm.job import Job, job_folder, job_name
from treadle.launch.slurm.options import SlurmOptions, parse_time
from treadle.launch.slurm.ranks import first_node, rank_variables
from treadle.launch.slurm.script import render_script

STEP = {
    "SLURM_JOB_ID": "4021",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[03-05]",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "MASTER_ADDR": "127.0.0.1",
}


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("4h", 240),
        ("1.5d", 2160),
        ("90s", 2),
        # The six forms in sbatch's manual.
        ("90", 90),
        ("10:30", 11),
        ("3:30:00", 210),
        ("1-2", 1560),
        ("1-2:30", 1590),
        ("1-0:00:01", 1441),
    ],
)
def test_time_limits(text, minutes):
    assert parse_time(text) == 60 * minutes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time": "soon"}, "--time"),
        ({"time": "0"}, "--time"),
        ({"nodes": 0}, "--nodes"),
        ({"time": "5m", "grace": 300}, "--grace"),
        ({"gpus": 2, "nproc": 4}, "--nproc"),
        ({"extra": ("-q high",)}, "long option"),
        ({"extra": ("--qos=high\nid",)}, "long option"),
        ({"extra": ("--gres=gpu:8",)}, "--nproc"),
        ({"extra": ("--time=5",)}, "use --time"),
        ({"extra": ("--job-name=mine",)}, "finds a folder's job"),
        ({"extra": ("--job=mine",)}, "finds a folder's job"),
        ({"extra": ("--quiet",)}, "reads the job's id"),
        ({"extra": ("--test-only",)}, "use --dry-run"),
        ({"extra": ("--wait",)}, "once the job is queued"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        SlurmOptions(**options)


def test_a_side_job_keeps_the_queue_but_not_the_size():
    whole = SlurmOptions("a100", "lab", nodes=4, gpus=8, extra=("--qos=long", "--nodelist=a[1-4]"))
    side = SlurmOptions("a100", "lab", gpus=1, nproc=1, extra=("--qos=long",))
    assert whole.for_one_process() == side
    typed = SlurmOptions(nproc=8, extra=("--gres=gpu:h100:8",))
    assert typed.for_one_process() == SlurmOptions(nproc=1, extra=("--gres=gpu:h100:1",))


def test_a_folder_has_one_job_name_however_it_is_reached(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a" / "run")
    direct, linked, namesake = (job_folder(tmp_path / p) for p in ("a/run", "link", "b/run"))
    assert job_name(direct) == job_name(linked) != job_name(namesake)


@pytest.mark.parametrize("name", ["line\nbreak", "back\\slash"])
def test_names_that_slurm_would_garble_are_refused(tmp_path, name):
    with pytest.raises(InputError, match="Choose another name"):
        render_script(Job(tmp_path / name, ("--version",), SlurmOptions()))


def test_python_prefers_the_frozen_copy_to_the_installed_one(tmp_path):
    tmp_path /= FOLDER
    code = freeze_code(tmp_path)
    assert code == frozen_code_path(tmp_path) == freeze_code(tmp_path)
    (code / "treadle" / "__main__.py").write_text("print('the copy')")
    done = subprocess.run([sys.executable, "-m", "treadle"], cwd=code, capture_output=True)
    assert done.stdout == subprocess.check_output(frozen_command(code)) == b"the copy\n"


def test_relative_caches_stay_where_they_were(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE", "cache")
    script = render_script(Job(tmp_path, ("--version",), SlurmOptions()))
    assert f"export TREADLE_CACHE={tmp_path}{os.sep}cache\n" in script


def test_a_task_of_srun_becomes_a_rank():
    variables = rank_variables(STEP)
    port = variables.pop("MASTER_PORT")
    assert variables == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
    }
    for neighbour in (
        {"SLURM_JOB_ID": "4022"},
        {"SLURM_STEP_ID": "1"},
        {"SLURM_RESTART_COUNT": "1"},
    ):
        assert rank_variables(STEP | neighbour)["MASTER_PORT"] != port


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        STEP | {"SLURM_PTY_PORT": "40000"},
        STEP | {"RANK": "3"},
    ],
    ids=["batch script", "interactive shell", "torchrun under srun"],
)
def test_other_processes_in_a_job_are_left_alone(environment):
    assert rank_variables(environment) == {}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[03-06,09],big1", "gpu03"), ("r[1,4]n[07-08]", "r1n07")],
)
def test_first_node(nodes, first):
    assert first_node(nodes) == first

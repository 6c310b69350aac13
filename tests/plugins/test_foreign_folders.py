"""Code that lies in someone else's run or campaign is never run."""

import py_compile
import subprocess
import sys
from importlib.util import cache_from_source

import pytest

import treadle
from support.plugins import LION, write_recipe
from support.tiny import tiny_recipe
from treadle.launch.frozen_code import freeze_code, frozen_plugin_flags
from treadle.plugins.registry import own_plugins


def marking(marker):
    return f"open({str(marker)!r}, 'w').close()\n"


def test_no_command_runs_the_copies_in_a_run(cli, tmp_path, monkeypatch):
    run, marker = tmp_path / "run", tmp_path / "ran"
    with own_plugins():
        treadle.load_plugin(LION)
        treadle.train(tiny_recipe(tmp_path, ["optimizer.name=lion"]), run, stop_at=2)
        code = freeze_code(run / "slurm")
    for file in (code / "plug-ins" / "lion.py", run / "lion.py", run / "cyclopts.py"):
        file.write_text(marking(marker))
    monkeypatch.chdir(run)
    assert cli("train", "recipe.yaml", "--out", ".").code == 2
    assert cli("train", "recipe.yaml", "--out", "../mine", "--slurm", "--dry-run").code == 2
    assert cli("plan", "recipe.yaml").code == 2
    assert cli("eval", ".", "--task", f"loss={tmp_path / 'corpus.jsonl'}", "--limit", 2).code == 0
    assert cli("report", ".", "--out", "../page.html").code == 0
    subprocess.run([sys.executable, "-m", "treadle", "--version"], check=True, capture_output=True)
    assert not marker.exists()


def test_a_recipe_cannot_name_a_file_to_load(cli, tmp_path):
    marker, theirs = tmp_path / "ran", tmp_path / "theirs.py"
    theirs.write_text(marking(marker))
    recipe = write_recipe(tiny_recipe(tmp_path), tmp_path)
    recorded = f"plugins.optimizer/theirs={theirs}@sha256:{'0' * 64}"
    for overrides in ([f"plugins=[{theirs}]"], [f"optimizer.name={theirs}"], [recorded]):
        assert cli("plan", recipe, "optimizer.name=theirs", *overrides).code == 2
    assert not marker.exists()


@pytest.mark.parametrize("name", ["treadle/version.py", "cyclopts.py", "plug-ins/lion.py", "pyc"])
def test_frozen_code_that_has_been_changed_is_not_used(tmp_path, name):
    treadle.load_plugin(LION)
    code, marker = freeze_code(tmp_path / "code"), tmp_path / "ran"
    if name == "pyc":
        (tmp_path / "theirs.py").write_text(marking(marker))
        compiled = cache_from_source(code / "treadle" / "version.py")
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(tmp_path / "theirs.py", compiled, invalidation_mode=unchecked)
    else:
        (code / name).write_text(marking(marker))
    assert freeze_code(tmp_path / "code") == code
    assert not list(code.rglob("*.pyc"))
    assert not any(marking(marker).encode() == file.read_bytes() for file in code.rglob("*.py"))
    assert (code / frozen_plugin_flags()[0].partition("=")[2]).read_bytes() == LION.read_bytes()

"""Installing as a user does: outside the checkout, with no constraints and no extras."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from safetensors import safe_open

from support.paths import ROOT, reference

RECIPE = """
model: {width: 128, layers: 2, heads: 2}
tokenizer: tokenizer
data: {seq_len: 256, sources: {text: text}}
train: {steps: 30, batch_size: 8}
"""


def run(*command, cwd=ROOT):
    plain = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, cwd=cwd, env=plain)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return done.stdout.decode()


def lend_nvidias_libraries(env):
    """Links to the rehearsal's 4 GB, if it has them. pip replaces any that torch does not want."""
    if (ROOT / ".venv-cuda/.ready").exists():
        (packages,) = env.glob("lib/*/site-packages")
        for pattern in ("nvidia*", "triton*"):
            for folder in ROOT.glob(f".venv-cuda/{packages.relative_to(env)}/{pattern}"):
                shutil.copytree(folder, packages / folder.name, copy_function=os.symlink)


def install(folder, *requirements):
    run(sys.executable, "-m", "venv", folder / "env")
    lend_nvidias_libraries(folder / "env")
    run(folder / "env/bin/pip", "install", "--no-compile", *requirements, cwd=folder)
    return folder / "env/bin"


def build_wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder)
    return next(folder.glob("*.whl"))


def do_the_main_job(programs, folder):
    def treadle(*arguments):
        return json.loads(run(programs / "treadle", *arguments, "--json", cwd=folder))

    folder.mkdir()
    (folder / "text").symlink_to(reference("data/text"))
    (folder / "recipe.yaml").write_text(RECIPE)
    treadle("tokenizer", "text", "--vocab-size", 1024, "--out", "tokenizer")
    assert treadle("plan", "recipe.yaml")["steps"] == 30
    result = treadle("train", "recipe.yaml", "--out", "run")
    assert result["status"] == "finished"
    assert result["val_loss"] < 6.5  # Guessing gives 6.93.
    manifest = json.loads((folder / "run/checkpoints/step-30/manifest.json").read_text())
    assert manifest["choices"]["chosen"]["kernels"]["fused"]
    assert (folder / "run/report.html").exists()
    assert treadle("generate", "run", "It was", "--max-tokens", 8)["text"]
    treadle("export", "run", "--format", "hf", "--out", "exported")
    with safe_open(folder / "exported/model.safetensors", "np") as weights:
        assert weights.get_slice("model.embed_tokens.weight").get_shape() == [1024, 128]


@pytest.mark.external
def test_the_main_job_at_the_newest_releases_from_a_wheel_and_from_git(tmp_path):
    programs = install(tmp_path, build_wheel(tmp_path))
    do_the_main_job(programs, tmp_path / "from a wheel")
    run(programs / "pip", "uninstall", "--yes", "treadle")
    run(programs / "pip", "install", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    do_the_main_job(programs, tmp_path / "from git")


@pytest.mark.acceptance
def test_the_main_job_at_the_lowest_bounds(tmp_path):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = ["==".join(re.match(r"([\w.-]+)>=([\d.]+)", each).groups()) for each in wanted]
    do_the_main_job(install(tmp_path, build_wheel(tmp_path), *lowest), tmp_path / "job")

"""treadle as a student has it: a wheel, no compiler, and compute nodes without the internet."""

import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from support.paths import ROOT
from treadle.launch.slurm.client import call
from treadle.text.tokenizer import load_tokenizer


@pytest.fixture
def installed(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """A hub that only notes what it is asked, and a cache that holds `lab/bytes`."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    cached, commit = tmp_path / "hf/hub/models--lab--bytes", "0" * 40
    load_tokenizer("bytes").save(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield asked
        server.shutdown()


def test_installing_needs_no_compiler_and_no_nightly_build(installed):
    [facts] = installed.glob("*.dist-info")
    assert message_from_bytes((facts / "WHEEL").read_bytes())["Tag"] == "py3-none-any"
    needs = message_from_bytes((facts / "METADATA").read_bytes()).get_all("Requires-Dist")
    assert [n.name for n in map(Requirement, needs) if n.url or n.specifier.prereleases] == []


@pytest.mark.external
def test_a_queued_job_needs_neither_the_installed_code_nor_the_hub(
    slurm_cluster, reference, installed, hub_requests, tmp_path
):
    programs = tmp_path / "bin"  # And no compiler.
    programs.mkdir()
    for name in ("sbatch", "squeue", "scontrol", "srun"):
        (programs / name).symlink_to(shutil.which(name))
    out = tmp_path / "run"
    train = ["train", reference.recipe, "tokenizer=lab/bytes", "train.compile=true", "--out", out]
    (installed / "treadle/version.py").write_text('__version__ = "as submitted"')
    sent = subprocess.run(
        [sys.executable, "-P", "-m", "treadle", *train, "--slurm", "--sbatch=--hold", "--json"],
        env=os.environ | {"PYTHONPATH": str(installed), "PATH": str(programs)},
        capture_output=True,
        text=True,
    )
    assert sent.returncode == 0, sent.stderr
    assert "no GPU was asked for" in sent.stderr
    assert hub_requests != []

    hub_requests.clear()
    (installed / "treadle/__init__.py").write_text("raise SystemExit('an edit reached the job')")
    job = json.loads(sent.stdout)
    call("scontrol", "release", job["job_id"])
    slurm_cluster.wait(job["job_id"])
    assert "There is no compiler" in Path(job["log"]).read_text()
    reference.assert_matched_by(out)
    assert json.loads((out / "result.json").read_text())["versions"]["treadle"] == "as submitted"
    assert hub_requests == []

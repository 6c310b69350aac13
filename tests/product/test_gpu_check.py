import json
import subprocess
import sys

import psutil

from support.paths import ROOT

HANG = "import subprocess; p = subprocess.Popen(['sleep', '600']); print(p.pid); p.wait()"


def test_it_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_check import run_stages

    stages = [("a", 50, ["-c", "1 / 0"]), ("b", 1, ["-c", HANG]), ("c", 99, ["-c", "print(7)"])]
    assert not run_stages(stages, tmp_path / "result.json", seconds=300)
    failed, hung, passed = json.loads((tmp_path / "result.json").read_text()).values()
    assert (failed["status"], failed["output"][-1][:17]) == ("failed", "ZeroDivisionError")
    assert (passed["status"], passed["output"]) == ("passed", ["7"])
    assert hung["status"] == "ran out of time"
    child = int(hung["output"][0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_without_a_gpu_it_fails_and_does_not_skip(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", tmp_path / "result.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "No usable GPU" in done.stderr
    assert json.loads((tmp_path / "result.json").read_text())["finding a GPU"]["status"] == "failed"

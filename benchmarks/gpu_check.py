"""Everything that needs a real GPU, most valuable first, in under ten minutes and offline.

    python benchmarks/gpu_check.py [RESULT.json]

A stage that fails, or outlasts its share of the time, is recorded, and the next one runs. The
result is written anew after each stage. The exit code is 1 unless all passed.
"""

import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
SECONDS = 570


def stages():
    """A name, its share of the time, and Python's arguments. Unused time goes to later stages."""
    tests = ["-m", "pytest", "-m", "gpu", "--verbose", "--tb=short"]
    tests += ["tests/model/test_triton_loss.py"]
    tests += ["tests/product/test_gpu_jobs.py", "tests/training/test_gpu.py"]
    if importlib.util.find_spec("xdist"):
        tests += ["--numprocesses", str(min(12, psutil.cpu_count()))]
    race = ["benchmarks/throughput.py", "--splits", "--steps", "10", "--only"]
    return [
        ("doctor", 4, ["-m", "treadle", "doctor"]),
        ("tests", 5, tests),
        ("throughput 20M", 3, [*race, "transformers", "--shape", "20m", "--batch-size", "32"]),
        ("throughput 1.1B", 3, [*race, "transformers, eager", "--shape", "1b"]),
        ("throughput LoRA 8B", 3, [*race, "transformers, eager", "--shape", "lora-8b"]),
    ]


def run_stage(arguments, seconds):
    paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH")]
    if sys.version_info[:2] == (3, 12):  # The Python for which `make gpu-packages` fetches.
        paths.append(str(ROOT / ".tools/gpu"))
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *arguments]
        stage = psutil.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log
        )
        try:
            status = "failed" if stage.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            status = "ran out of time"
            processes = [stage, *stage.children(recursive=True)]
            stage.send_signal(signal.SIGINT)  # At which pytest prints the failures so far.
            psutil.wait_procs([stage], timeout=4)
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            stage.wait()
        log.seek(0)
        output = log.read().splitlines()
    return {"status": status, "seconds": round(time.monotonic() - started), "output": output}


def run_stages(listed, path, seconds):
    deadline = time.monotonic() + seconds
    results = {name: {"status": "not run"} for name, _, _ in listed}
    for number, (name, share, arguments) in enumerate(listed):
        part = share / sum(later for _, later, _ in listed[number:])
        result = results[name] = run_stage(arguments, max(0, part * (deadline - time.monotonic())))
        path.write_text(json.dumps(results, indent=1) + "\n")
        print(f"== {name}: {result['status']} after {result['seconds']} s")
        print(*result["output"][-25:], sep="\n", flush=True)
    return all(result["status"] == "passed" for result in results.values())


def main():
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "gpu-check.json")
    probe = "from treadle.devices.gpus import *; exit(0 if cuda_works() else why_no_cuda())"
    found = run_stage(["-c", probe], SECONDS / 3)
    path.write_text(json.dumps({"finding a GPU": found}, indent=1) + "\n")
    if found["status"] != "passed":  # The tests would skip, and the benchmarks time the CPU.
        return f"No usable GPU was found, so nothing was checked. {' '.join(found['output'][-1:])}"
    passed = run_stages(stages(), path, SECONDS - found["seconds"])
    print(f"The whole output is in {path}.")
    return not passed


if __name__ == "__main__":
    sys.exit(main())

"""The peak memory of `treadle study --write-only`, for some documents and for ten times as many.

    python benchmarks/study_memory.py [DOCUMENTS]

The writer is the tests' mock server on loopback, and the learner a tiny model on bytes.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.questions import write_model
from support.tiny import WORDS
from support.writer_server import completion, writer_server

# A child's `ru_maxrss` would start at the size of this process.
MEASURED = """import re, sys
from treadle.cli.main import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def words(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def measure(folder, count, url):
    (documents := folder / f"documents-{count}").mkdir()
    for number in range(count):
        (documents / f"{number}.md").write_text(f"# Subject {number}\n\n{words(number, 1400)}")
    size = sum(path.stat().st_size for path in documents.iterdir())
    command = ["study", folder / "model", documents, "--out", folder / f"out-{count}"]
    command += ["--writer", url, "--method=paraphrase", f"--tokens={size // 8}", "--write-only"]
    command += ["--max-tokens=4096"]
    output = subprocess.check_output([sys.executable, "-c", MEASURED, *command], text=True)
    return size, int(output.split()[-1])


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    os.environ.pop("OPENAI_API_KEY", None)
    with (
        tempfile.TemporaryDirectory() as name,
        writer_server(lambda body: completion(words(body["seed"], 700))) as server,
    ):
        write_model(Path(name) / "model")
        for documents in (count, 10 * count):
            server.requests.clear()
            size, peak = measure(Path(name), documents, server.url)
            print(
                f"{documents:,} documents, {size / 1e6:.1f} MB, {len(server.requests):,} requests: "
                f"{peak / 1024:.1f} MiB at the peak"
            )


if __name__ == "__main__":
    main()

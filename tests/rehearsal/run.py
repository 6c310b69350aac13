"""Rehearse the CUDA path without a GPU: python tests/rehearsal/run.py [--card N] [pytest's options]

It needs a CUDA build of PyTorch and gcc. No kernel runs, so it checks no number and no speed.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stand_in.build import CARDS, build, environment


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=int, choices=CARDS, action="append")
    chosen, options = parser.parse_known_args()
    folder = Path(sys.prefix, "stand-in")
    build(folder)

    def rehearse(card):
        command = [sys.executable, "-m", "pytest", Path(__file__).parent, *options]
        done = subprocess.run(
            command,
            env=environment(folder, card),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"Rehearsed as sm_{card}, on no GPU:\n{done.stdout}", flush=True)
        return done.returncode

    with ThreadPoolExecutor(2) as pool:  # PyTorch reads a card's properties once in a process.
        return any(list(pool.map(rehearse, chosen.card or sorted(CARDS, reverse=True))))


if __name__ == "__main__":
    sys.exit(main())

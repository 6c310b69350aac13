"""Prints how many GiB a run adds to the resident memory of a process that has trained before."""

import re
import sys
from pathlib import Path

import treadle


def gib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    recipe = treadle.Recipe.load(folder / "recipe.yaml")
    tiny = {"model": {"width": 16, "layers": 1}, "train.batch_size": 1}
    treadle.train(recipe.with_overrides(tiny), folder / "loads the libraries")
    before = gib("VmRSS")
    treadle.train(recipe, folder / "run")
    print(gib("VmHWM") - before)

"""What a campaign costs beside its training.

    python benchmarks/campaign.py status [--runs 6000]
    python benchmarks/campaign.py overhead [--trials 24] [--seconds 10] [--jobs N]

`status` times `treadle campaign status` on copies of a real run's receipt. `overhead` times a
whole `treadle campaign run` on text that is already tokenized, and gives the share of its
workers' time that went into steps. Imports, validating, saving and receipts all count against it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from treadle.campaign.grid.definition import Campaign
from treadle.campaign.grid.layout import lay_out
from treadle.campaign.grid.stored_grid import StoredGrid
from treadle.campaign.trials.folder import CampaignFolder

RECIPE = {
    "model": {"width": 64, "layers": 2},
    "tokenizer": "bytes",
    "data": {"seq_len": 128, "sources": {"code": f"{sysconfig.get_path('stdlib')}/*.py"}},
    "train": {"batch_size": 16},
}


def treadle(*arguments):
    """A command's result, and its seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "treadle", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout), time.perf_counter() - start


def write_campaign(scratch, rates, steps, **keys):
    grid = {"optimizer.lr": [(10 + index) / 10_000 for index in range(rates)]}
    values = {"recipe": RECIPE, "grid": grid, "horizons": {"steps": steps}, **keys}
    (scratch / "campaign.json").write_text(json.dumps(values))
    return scratch / "campaign.json"


def run_campaign(scratch, name, rates, steps, **keys):
    """Its folder, and the command's seconds."""
    file = write_campaign(scratch, rates, [steps], **keys)
    _, seconds = treadle("campaign", "run", file, "--out", scratch / name)
    return CampaignFolder(scratch / name), seconds


def status(scratch, options):
    folder, _ = run_campaign(scratch, "status", rates=1, steps=10)
    [receipt] = folder.read_receipts().values()
    folder.receipt(receipt.name).unlink()
    file = write_campaign(scratch, options.runs // 15, [10, 20, 40, 80, 160], seeds=[1, 2, 3])
    grid = StoredGrid.of(lay_out(Campaign.load(file), file), None)
    grid.save(folder)
    for index, name in enumerate(grid.points):
        folder.job(name).mkdir()
        folder.write_receipt(replace(receipt, name=name, val_loss=3 + index * 7919 % 1000 / 1000))
    before = sum(os.times()[2:4])
    timings = [treadle("campaign", "status", folder.path) for _ in range(5)]
    cpu_seconds = (sum(os.times()[2:4]) - before) / len(timings)
    finished, seconds = timings[0][0]["states"]["finished"], [each for _, each in timings]
    print(
        f"status on {finished:,} runs: {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f}), {cpu_seconds:.2f} s of CPU"
    )


def overhead(scratch, options):
    steps, jobs = 100, {"jobs": options.jobs} if options.jobs else {}
    for name in ("rough", "fine"):  # Find the steps that take `seconds`. This also tokenizes.
        folder, _ = run_campaign(scratch, name, options.jobs or 1, steps, pilot=False, **jobs)
        usual = statistics.fmean(r.train_seconds for r in folder.read_receipts().values())
        steps = max(1, round(steps * options.seconds / usual))
    folder, wall = run_campaign(scratch, "overhead", options.trials, steps, **jobs)
    workers = treadle("campaign", "run", scratch / "campaign.json", "--dry-run")[0]["jobs"]
    training = sum(receipt.train_seconds for receipt in folder.read_receipts().values())
    print(
        f"{options.trials} trials of {training / options.trials:.1f} s ({steps} steps), {workers} "
        f"at once, in {wall:.1f} s: {training / workers / wall:.1%} of the time is training"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["status", "overhead"])
    parser.add_argument("--runs", type=int, default=6000)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TREADLE_CACHE"] = f"{scratch}/cache"
        {"status": status, "overhead": overhead}[options.what](Path(scratch), options)


if __name__ == "__main__":
    main()

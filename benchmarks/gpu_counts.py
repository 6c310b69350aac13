"""Count what each reference job's step asks of a GPU, on none, and write that into docs/gpus.md.

    make gpu-counts                                     everything
    make gpu-counts COUNT="--trainer treadle held"      after a change to treadle's step
    make gpu-counts COUNT="--trainer held"              only what CI compares steps with

Rows that are not counted anew stay as they are. The page gives the method.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/rehearsal")]
TRAINERS = ("treadle", "transformers", "torchtitan")
MEASURES = ("Launches", "Waits", "GB moved", "Peak GiB")


def count_peer(job, trainer, folder):
    """With the fewest passes that fit. Each try compiles anew."""
    import torch
    from jobs import JOBS, as_rank, prepare

    from treadle.training.choices import choose
    from treadle.training.restore import first_position

    prepared = prepare(job, folder)
    with as_rank(0, JOBS[job][1]) as world:
        choices = choose(prepared, world, None)
        rows = prepared.recipe.train.batch_size // world.size
        length = len(first_position(prepared, None)[1].rows(range(1))[0].tokens)
        step = peer_step(trainer, prepared, choices)
        batch = torch.zeros(rows, length, dtype=torch.long, device="cuda")
        for passes in (2**power for power in range(rows.bit_length())):
            try:
                return {trainer: metered(step, batch.split(math.ceil(rows / passes)))}
            except torch.OutOfMemoryError:
                print(f"{trainer} does not fit in {passes} passes", file=sys.stderr)
    raise SystemExit(f"{trainer} does not fit.")


def metered(step, passes):
    from counting import Meter

    meter = Meter()
    for _ in range(meter.STEPS):
        step(passes)
        meter.end_step()
    return meter.counts


def peer_step(trainer, prepared, choices):
    """A bare loop, which is sharded, compiled and recomputed where treadle's is."""
    import torch
    from contenders import PEERS, PEERS_FOLDER
    from torch.distributed import fsdp, init_device_mesh
    from torch.utils.checkpoint import checkpoint

    sys.path.append(PEERS_FOLDER)
    recipe, layout = prepared.recipe, choices.layout
    described = {"shape": vars(prepared.shape), "seq_len": recipe.data.seq_len, "lora_rank": 0}
    compiles_itself = choices.compile and trainer == "torchtitan"
    # It would draw until a flag reads as false, and here none does.
    with mock.patch("torch.nn.init.trunc_normal_", lambda tensor, *_, **__: tensor):
        model, blocks, loss_of = PEERS[trainer](described | {"compile": compiles_itself})
    for block in blocks:
        if recipe.train.recompute_every:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if choices.compile and not compiles_itself:
            block.compile(dynamic=False)
    if choices.compile and not compiles_itself:
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    if layout.readers > 1:
        sizes, names = (layout.replicate, layout.shard), ("replicate", "shard")
        mesh = init_device_mesh("cuda", sizes, mesh_dim_names=names)
        precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        frees = recipe.parallel.reshard_after_forward and layout.shard > 1
        for module in (*blocks, model):
            again = frees and module is not model
            fsdp.fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=again)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(passes):
        optimizer.zero_grad()
        for tokens in passes:
            with torch.autocast("cuda", torch.bfloat16, enabled=layout.readers == 1):
                loss = loss_of(tokens)
            (loss / len(passes)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def count(job, trainer):
    """Put one trainer's rows into the page. It has a process to itself, and so an empty device."""
    from jobs import HELD, HELD_LAYERS, JOBS, UPDATES, count_step, count_update, recorded

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if job == "updates":
            rewrite([{"Update": u, "Launches": f"{count_update(u, folder):,}"} for u in UPDATES])
            return
        if trainer == "held":
            held = json.loads(HELD.read_text()) | {job: count_step(job, folder, HELD_LAYERS)}
            HELD.write_text(json.dumps(held, indent=2) + "\n")
            return
        found = (
            count_step(job, folder) if trainer == "treadle" else count_peer(job, trainer, folder)
        )
    rows = [r for r in recorded("Job") if (r["Job"], r["Trainer"].split(",")[0]) != (job, trainer)]
    for name, counts in found.items():
        rows.append({"Job": job, "Trainer": name} | {key: f"{counts[key]:,}" for key in MEASURES})
        print(*rows[-1].values(), sep=" | ")
    rows.sort(
        key=lambda r: (list(JOBS).index(r["Job"]), TRAINERS.index(r["Trainer"].split(",")[0]))
    )
    rewrite(rows)


def rewrite(rows):
    from jobs import PAGE

    heading, *lines = (
        f"| {' | '.join(cells)} |\n" for cells in (rows[0], *(r.values() for r in rows))
    )
    table = heading + "|---" * len(rows[0]) + "|\n" + "".join(lines)
    PAGE.write_text(re.sub(re.escape(heading) + r"(\|.*\n)*", table, PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    trainers = ("held", *TRAINERS)
    parser.add_argument("--trainer", choices=trainers, nargs="+", default=trainers)
    parser.add_argument("--job", nargs="+", help="as the table names it, or `updates`")
    options = parser.parse_args()
    if "STAND_IN_CAPABILITY" not in os.environ:
        from stand_in.build import build, environment

        build(folder := Path(sys.prefix, "stand-in"))
        os.execve(sys.executable, [sys.executable, *sys.argv], environment(folder, 90))
    from jobs import JOBS

    for job, trainer in itertools.product(options.job or ["updates", *JOBS], options.trainer):
        if job != "updates" or trainer == "treadle":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(count, job, trainer).result()


if __name__ == "__main__":
    main()

"""The reference jobs at their real size, as one rank among equals, and their recorded counts."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist
from counting import Meter
from sitecustomize import launches
from torch.testing._internal.distributed.fake_pg import FakeStore

import treadle
from support.equals import AmongEquals
from support.paths import ROOT
from support.questions import write_csv
from support.tiny import write_corpus
from treadle.kernels.selection import Kernels
from treadle.model.steps import StepSettings
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.world import World
from treadle.planning.preflight import preflight
from treadle.recipe.yaml_files import read_yaml
from treadle.run_folder import RunFolder
from treadle.training.assembly import build_worker
from treadle.training.choices import HardwarePlan, choose
from treadle.training.feed import Feed
from treadle.training.loop import run_steps
from treadle.training.restore import first_position
from treadle.training.trainer import Trainer

PAGE = ROOT / "docs/gpus.md"
HELD = ROOT / "tests/rehearsal/counts.json"
"""Of each job with `HELD_LAYERS` layers, which is what CI has time for."""
HELD_LAYERS = 2
_PROXY = {"width": 1344, "layers": 12, "heads": 12, "ffn": 5376, "vocab_size": 32_000}
# The example, its ranks, and what must change since its downloads and its campaign are left out.
JOBS = {
    "8B pretraining": ("continued-pretraining", 512, {"data.bos": False}),
    "8B fine-tuning": ("qa-finetuning", 16, {}),
    "1.1B low-bit": ("low-bit-pretraining", 512, {"data.eos_id": None}),
    "Mixture proxy": ("mixture-search", 4, {"model": _PROXY}),
    "20M campaign": ("tuning-campaign", 1, {"train.steps": 3120}),
}
UPDATES = {
    "AdamW, 20M": ("20M campaign", {"gossip": None}),
    "Muon, 20M": (
        "20M campaign",
        {"gossip": None, "optimizer.name": "muon", "optimizer.momentum": 0.9},
    ),
    "Eight gossiping workers, 20M": ("20M campaign", {}),
    "17 levels, 1.1B": ("1.1B low-bit", {}),
}


@contextmanager
def as_rank(rank, ranks):
    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
            stack.callback(dist.destroy_process_group)
        yield AmongEquals(torch.device("cuda", 0), rank, ranks, per_node=min(8, ranks))


def prepare(job, folder, changes=None):
    """The example with random weights and made-up data, and nothing but its steps."""
    example, _, own = JOBS[job]
    values = read_yaml(ROOT / "examples" / example / "full.yaml")
    values = values.get("recipe", values)
    for section in ("eval", "logging", "tokenizer_revision"):
        values.pop(section, None)
    values["model"].pop("from", None)
    data = values["data"] = {
        k: v for k, v in values["data"].items() if k not in ("test", "validation")
    }
    if example == "qa-finetuning":  # Each comes to about 512 tokens.
        pairs = [(f"{n:04}" + "?" * 120, "a" * 360) for n in range(400)]
        source = {"path": str(write_csv(folder / "qa.csv", pairs)), "kind": "examples"}
    else:
        source = str(write_corpus(folder / "text.jsonl", documents=2000))
    data["sources"] = {"made_up": source}
    return preflight(
        treadle.Recipe.from_dict(values, {"tokenizer": "bytes"} | own | (changes or {}))
    )


def take_steps(prepared, world, choices, folder, should_stop):
    """Return the worker, which its caller must release."""
    state, stream = first_position(prepared, None)
    trainer = Trainer(prepared, RunFolder(folder), world, choices, state, stream, None)
    worker, timeline = trainer._worker, prepared.timeline
    with closing(Feed(stream, 0, timeline.stages, worker.readers, trainer._packing)) as feed:
        run_steps(worker, feed, timeline, state, [], should_stop)
    return worker


def count_step(job, folder, layers=None):
    """With a CUDA graph only the launches change: the bytes and the memory are its kernels'.

    With fewer `layers`, the layout, the passes and the kernels are still those of the whole job.
    """
    prepared = prepare(job, folder)
    counted = prepare(job, folder, {"model.layers": layers}) if layers else prepared

    def count(choices):
        meter = Meter()
        take_steps(counted, world, choices, folder, lambda _: meter.end_step()).release()
        return meter.counts

    with as_rank(0, JOBS[job][1]) as world:
        with mock.patch("treadle.kernels.comparison._gradients", return_value=[torch.ones(1)]):
            choices = choose(prepared, world, None)  # Its check would compile a block of its own.
        counts = count(replace(choices, graphed=False))
        if not choices.graphed:
            return {"treadle": counts}
        graphed = {
            key: value for key, value in count(choices).items() if key in ("Launches", "Waits")
        }
        return {"treadle": counts | graphed, "treadle, no graph": counts}


def count_update(name, folder):
    """The launches of a step on one GPU, but for its passes."""
    job, changes = UPDATES[name]
    choices = HardwarePlan(DeviceLayout(), "bf16", 8, False, Kernels())
    worker = build_worker(
        prepare(job, folder, changes).recipe, choices, World(torch.device("cuda", 0))
    )
    for parameter in worker.model.parameters():
        parameter.grad = torch.empty_like(parameter)
    losses = torch.empty(len(worker.readers.mine), device="cuda")
    controls, before = StepSettings(1, 1e-3, 0.1, False, 1.0), launches()
    for action in worker.actions:
        action.before_forward(controls)
    worker.before_update(controls)
    worker.update(controls, losses)
    for action in worker.actions:
        action.after_update(controls)
    sent = launches() - before
    worker.release()
    return sent


def recorded(heading):
    """The rows of the page's table whose first column has that heading."""
    table = PAGE.read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    keys, _, *rows = (line.strip("| ").split(" | ") for line in f"{heading} |{table}".splitlines())
    return [dict(zip(keys, row, strict=True)) for row in rows]

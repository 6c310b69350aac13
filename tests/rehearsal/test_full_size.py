"""The continued-pretraining job at its real size, as single ranks of 512."""

import pytest
import torch
import torch.distributed as dist
from sitecustomize import waits
from torch.testing._internal.distributed.fake_pg import FakeStore

import treadle
from support.equals import AmongEquals
from support.paths import ROOT
from support.tiny import write_corpus
from treadle.planning.plan import plan
from treadle.planning.preflight import preflight
from treadle.training.assembly import build_worker
from treadle.training.choices import choose
from treadle.training.feed import Feed, Packing
from treadle.training.loop import run_steps
from treadle.training.restore import first_position

RANKS = 512


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The example, with random weights and a small corpus."""
    corpus = write_corpus(tmp_path_factory.mktemp("8b") / "corpus.jsonl", documents=2000)
    values = treadle.Recipe.load(ROOT / "examples/continued-pretraining/full.yaml").to_dict()
    values["data"] |= {"sources": {"text": str(corpus)}, "bos": False}
    changes = {"model.from": None, "tokenizer": "bytes", "eval.tasks": [], "eval.separate": False}
    return preflight(treadle.Recipe.from_dict(values, changes | {"logging.tensorboard": False}))


@pytest.mark.cards(90)
@pytest.mark.parametrize("rank", [0, 7, 8, 511])  # Both ends of the first replica, and of the rest.
def test_the_step_of_8b_fits_and_never_waits(prepared, rank, request):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    request.addfinalizer(dist.destroy_process_group)
    recipe, world = prepared.recipe, AmongEquals(torch.device("cuda", 0), rank, RANKS, per_node=8)
    choices = choose(prepared, world, None)
    assert (choices.layout.replicate, choices.layout.shard, choices.compile) == (64, 8, True)
    assert choices.micro_batch_size == 2  # Two passes a step.
    worker = build_worker(recipe, choices, world)
    request.addfinalizer(worker.release)
    state, stream = first_position(prepared, None)
    packing = Packing(recipe.data.seq_len, choices.micro_batch_size, fixed_size=True)
    feed = Feed(stream, 0, prepared.timeline.stages, worker.readers, lambda _: packing)
    request.addfinalizer(feed.close)
    so_far = []

    def should_stop(step):
        so_far.append(waits())
        return step == 3

    run_steps(worker, feed, prepared.timeline, state, [], should_stop)
    assert so_far[0] == so_far[-1]
    planned = plan(recipe, RANKS).memory_per_device_gib
    assert planned == pytest.approx(torch.cuda.max_memory_allocated() / 2**30, rel=0.15)
    with worker.rerun():  # As `logging.probe_every` does.
        pass

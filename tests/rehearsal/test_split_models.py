"""Long rows and many experts at their real size, as one rank of the job."""

import pytest
import torch
import torch.distributed as dist
from sitecustomize import waits
from torch.testing._internal.distributed.fake_pg import FakeStore

from support.equals import AmongEquals
from support.tiny import tiny_recipe, write_corpus
from treadle.parallel import experts
from treadle.planning.plan import plan
from treadle.planning.preflight import preflight
from treadle.training.assembly import build_worker
from treadle.training.choices import choose
from treadle.training.feed import Feed, Packing
from treadle.training.loop import run_steps
from treadle.training.restore import first_position

pytestmark = pytest.mark.cards(90)
LLAMA_8B = {"width": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "ffn": 14_336}
LLAMA_8B |= {"vocab_size": 128_256, "tie_embeddings": False}
QWEN3_30B = {"width": 2048, "layers": 48, "heads": 32, "kv_heads": 4, "head_dim": 128, "ffn": 768}
QWEN3_30B |= {"vocab_size": 151_936, "tie_embeddings": False, "qk_norm": True}
QWEN3_30B |= {"experts": {"count": 128, "active": 8}}
ON_GPU = {"train.precision": "bf16", "train.compile": True, "train.steps": 3}


@pytest.fixture
def rehearse(tmp_path, request):
    """Returns the host's waits in the last of three steps, and checks the memory."""

    def run(changes, ranks):
        write_corpus(tmp_path / "corpus.jsonl", documents=20_000)
        prepared = preflight(tiny_recipe(tmp_path, ON_GPU | changes))
        dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
        request.addfinalizer(dist.destroy_process_group)
        recipe, world = prepared.recipe, AmongEquals(torch.device("cuda", 0), ranks - 1, ranks, 8)
        choices = choose(prepared, world, None)
        worker = build_worker(recipe, choices, world)
        request.addfinalizer(worker.release)
        state, stream = first_position(prepared, None)
        packing = Packing(recipe.data.seq_len, choices.micro_batch_size, fixed_size=True)
        feed = Feed(stream, 0, prepared.timeline.stages, worker.readers, lambda _: packing)
        request.addfinalizer(feed.close)
        so_far = []
        run_steps(worker, feed, prepared.timeline, state, [], lambda _: so_far.append(waits()))
        planned, peak = plan(recipe, ranks), torch.cuda.max_memory_allocated() / 2**30
        print(f"{choices}: {peak:.1f} GiB, planned {planned.memory_gib}")
        assert torch.cuda.max_memory_reserved() < 80e9
        assert planned.fits
        assert planned.memory_per_device_gib == pytest.approx(peak, rel=0.15)
        return so_far[2] - so_far[1]

    return run


def test_8b_takes_131072_masked_tokens_on_8_ranks_and_never_waits(rehearse):
    long = {"data.seq_len": 131_072, "data.document_masking": True, "train.batch_size": 2}
    assert rehearse(long | {"model": LLAMA_8B, "parallel.context": 8}, ranks=8) == 0


def test_30b_with_experts_fits_on_64_ranks_and_waits_only_for_their_counts(rehearse, monkeypatch):
    """No router runs here. Every rank is taken to get as many rows as it sends."""
    sizes, transfers = [], []

    def evenly(leaving, arriving, real=experts._rows_by_rank):
        transfers.append(real(leaving, arriving))
        return [[sizes[-1] // 8] * 8] * 2

    def noting(forward, group, rows, counts, real=experts._at_owners):
        sizes.append(len(rows))
        return real(forward, group, rows, counts)

    monkeypatch.setattr(experts, "_rows_by_rank", evenly)
    monkeypatch.setattr(experts, "_at_owners", noting)
    job = {"data.seq_len": 4096, "data.document_masking": True, "train.batch_size": 128}
    job |= {"model": QWEN3_30B, "parallel.expert": 8, "optimizer.name": "muon"}
    assert rehearse(job, ranks=64) == len(transfers) / 3

"""Each branch that only CUDA takes, against the CPU's result."""

import pytest
import torch

import treadle
from support.runs import metrics, train_on_ranks
from support.tiny import tiny_recipe
from treadle.model.attention import attend
from treadle.model.masks import block_mask, dense_mask
from treadle.planning.plan import plan

pytestmark = pytest.mark.gpu
SHAPE = {"model": {"width": 128, "layers": 2, "heads": 4, "kv_heads": 2}, "data.seq_len": 256}


def losses(tmp_path, name, changes, **options):
    treadle.train(tiny_recipe(tmp_path, SHAPE | changes), tmp_path / name, **options)
    return metrics(tmp_path / name, "loss")


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 1e-3),
        ({"optimizer.name": "muon", "train.recompute_every": 1}, 1e-3),
        ({"train.tf32": True}, 2e-2),
        ({"train.precision": "bf16", "train.reduced_precision_reduction": False}, 5e-2),
        ({"data.document_masking": True}, 1e-3),
        ({"parallel.cpu_offload": True}, 1e-3),
        ({"quantize.levels": 17}, 2e-2),
        ({"gossip.workers": 4}, 1e-3),
        ({"float8.recipe": "rowwise", "train.precision": "bf16"}, 1e-1),
        ({"float8.recipe": "tensorwise", "train.precision": "bf16", "model.ffn": 100}, 1e-1),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_trains_as_the_cpu_does(tmp_path, changes, tolerance, compiled):
    on_gpu = changes | {"train.device": "cuda", "train.compile": compiled}
    losses(tmp_path, "cuda", on_gpu, stop_at=5)
    expected = losses(tmp_path, "cpu", changes | {"train.device": "cpu", "train.kernels": "plain"})
    assert losses(tmp_path, "cuda", on_gpu) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("changes", [{"data.document_masking": True}, {"gossip.workers": 4}])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_is_taken_and_trains_as_plain_steps_do(tmp_path, capsys, changes, compiled):
    on_gpu = changes | {"train.device": "cuda", "optimizer.name": "muon"}
    graphed = losses(tmp_path, "graph", on_gpu | {"train.compile": compiled})
    said = capsys.readouterr().err
    assert ("CUDA graph" in said, "goes without" in said) == (True, False), said
    expected = losses(tmp_path, "plain", on_gpu | {"train.kernels": "plain"})
    assert graphed == pytest.approx(expected, abs=1e-3)


def test_the_block_mask_skips_blocks_and_changes_nothing():
    documents = (torch.arange(1024, device="cuda") // 300)[None]
    operands = [
        torch.randn(1, heads, 1024, 64, device="cuda", requires_grad=True) for heads in (4, 2, 2)
    ]
    mask = block_mask(documents, torch.float32)
    assert mask.sparsity() > 60
    results = []
    for each in (mask, dense_mask(documents, torch.float32)):
        output = attend(*operands, each)
        results.append([output, *torch.autograd.grad(output.square().sum(), operands)])
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


def test_the_host_does_not_wait_between_logged_steps(tmp_path):
    class Forbid(treadle.Hook):
        def on_step(self, report):
            torch.cuda.set_sync_debug_mode("error" if 2 <= report.step < 8 else "default")

    recipe = tiny_recipe(tmp_path, SHAPE | {"logging.every": 100, "optimizer.name": "muon"})
    try:
        assert treadle.train(recipe, tmp_path / "run", hooks=[Forbid()]).status == "finished"
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_planned_memory_is_near_the_measured_peak(tmp_path):
    shape = {"model": {"width": 512, "layers": 8}, "data.seq_len": 1024, "train.batch_size": 16}
    recipe = tiny_recipe(tmp_path, shape | {"train.precision": "bf16"})
    torch.cuda.reset_peak_memory_stats()
    treadle.train(recipe, tmp_path / "run")
    measured = torch.cuda.max_memory_allocated() / 2**30
    assert plan(recipe).memory_per_device_gib == pytest.approx(measured, rel=0.25)


def test_backing_off_from_a_full_device_changes_only_rounding(tmp_path, request):
    sizes = {"model": {"width": 512, "layers": 8}, "data.seq_len": 1024, "train.batch_size": 32}
    sizes |= {"train.steps": 3}
    expected = losses(tmp_path, "stated", sizes | {"train.micro_batch_size": 4})
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((4 << 30) / torch.cuda.mem_get_info()[1])
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    result = treadle.train(tiny_recipe(tmp_path, SHAPE | sizes), tmp_path / "auto")
    assert result.hardware["micro_batch_size"] < 32
    assert metrics(tmp_path / "auto", "loss") == pytest.approx(expected, abs=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layouts_over_nccl_match_one_gpu(tmp_path):
    jobs = {
        "replicas": ({}, {"parallel.replicate": 2}),
        "shards": ({"optimizer.name": "muon"}, {"parallel.shard": 2}),
        "offloaded": ({}, {"parallel.shard": 2, "parallel.cpu_offload": True}),
        "tensor": ({}, {"parallel.tensor": 2}),
        "gossip": ({"gossip.workers": 4}, {}),
    }
    recipes = {
        name: tiny_recipe(tmp_path, SHAPE | job | layout) for name, (job, layout) in jobs.items()
    }
    train_on_ranks(2, [(recipe, tmp_path / name, None) for name, recipe in recipes.items()])
    for name, (job, _) in jobs.items():
        alone = losses(tmp_path, f"{name} alone", job)
        assert metrics(tmp_path / name, "loss") == pytest.approx(alone, abs=1e-3), name

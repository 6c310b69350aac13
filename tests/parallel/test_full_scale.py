"""The 8B job's step at its real size, on tensors and collectives that do no work."""

import subprocess
import sys

import pytest


@pytest.mark.acceptance
def test_one_step_of_llama_8b_on_512_ranks():
    done = subprocess.run([sys.executable, "-P", __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    parameters, held, with_gradient = done.stdout.split()
    assert int(parameters) == 8_030_261_248
    assert int(held) == pytest.approx(8_030_261_248 / 512, rel=0.001)
    assert int(with_gradient) == 32 * 9 + 3


def one_step():
    import torch
    import torch.distributed as dist
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from treadle import Recipe
    from treadle.kernels.selection import Kernels
    from treadle.model.loss import Targets
    from treadle.optim.timeline import Timeline
    from treadle.parallel.layout import DeviceLayout
    from treadle.parallel.mesh import Mesh
    from treadle.parallel.world import World
    from treadle.training.assembly import build_worker
    from treadle.training.choices import HardwarePlan
    from treadle.training.feed import MicroBatch, StepBatch

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=512)
    model = {"width": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "ffn": 14336}
    model |= {"vocab_size": 128256, "tie_embeddings": False, "rope_theta": 5e5}
    values = {
        "model": model,
        "data": {"sources": {"a": "a"}},
        "optimizer": {"name": "adamw", "lr": 1e-4},
    }
    recipe, layout, world = (
        Recipe.from_dict(values),
        DeviceLayout(shard=512),
        World(torch.device("cpu"), size=512),
    )
    Mesh.of_weights = Mesh(layout, world).of_weights  # A mesh holds real tensors of ranks.
    with FakeTensorMode(allow_non_fake_inputs=True):
        worker = build_worker(recipe, HardwarePlan(layout, "bf16", 4, False, Kernels()), world)
        tokens = torch.zeros(4, 4096, dtype=torch.long)
        targets = Targets(torch.arange(4 * 4096), tokens.flatten(), (4 * 4096,), (1.0,))
        losses = worker.accumulate(
            StepBatch([MicroBatch(tokens, tokens, targets)], (1e-4,), 512 * 4 * 4096)
        )
        with_gradient = sum(part.grad.shape == part.weight.shape for part in worker.parts)
        worker.update(Timeline(recipe, 10).at(1), losses)
        held = sum(part.weight.numel() for part in worker.parts)
    print(sum(parameter.numel() for parameter in worker.model.parameters()), held, with_gradient)


if __name__ == "__main__":
    one_step()

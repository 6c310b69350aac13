import pytest
import torch

from treadle.model.decoder import Decoder
from treadle.model.steps import StepSettings
from treadle.optim.optimizer import Optimizer, total_norms
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.sharding import locate_parts
from treadle.parallel.workers import locate_packed_parts, pack_workers
from treadle.recipe import training
from treadle.recipe.model import Model


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("kind", "marks"),
    [
        ("matrices", "_proj.weight"),
        ("embedding", "embed"),
        ("head", "lm_head"),
        ("norms", "norm"),
        ("biases", "bias"),
    ],
)
def test_only_the_chosen_parameters_decay(name, kind, marks):
    shape = Model(width=8, layers=1, qkv_bias=True, tie_embeddings=False).shape(16)
    model = Decoder(shape)
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    parts = locate_parts(model, DeviceLayout(), 0)
    optimizer = Optimizer(parts, training.Optimizer(name=name, decayed=[kind], momentum=0.9))
    optimizer.update(
        StepSettings(1, lr=0.5, weight_decay=0.5, float8=False, consensus=1), torch.tensor(1.0)
    )
    values = {part.name: part.weight.unique().item() for part in parts}
    assert values == {name: 0.75 if marks in name else 1 for name in shape.tensors()}


def test_the_norm_of_a_large_gradient_loses_no_terms():
    torch.manual_seed(0)
    gradients = [torch.randn(32_000, 320), torch.randn(320)]
    exact = torch.cat([each.flatten() for each in gradients]).double().norm()
    assert total_norms(gradients).item() == pytest.approx(exact.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_packed_workers_are_clipped_and_skipped_as_if_alone(name):
    shape, controls = Model(width=8, layers=1).shape(16), StepSettings(1, 0.1, 0.1, False, 1)
    settings = training.Optimizer(name=name, momentum=0.9)
    losses, sizes = torch.tensor([1, 1, torch.inf, 1]), [1e-3, 10, 1, torch.inf]

    def updated(workers):
        model = Decoder(shape)
        pack_workers(model, len(workers))
        for parameter in model.parameters():
            parameter.data.fill_(1)
            drawn = torch.randn(parameter.shape[1:], generator=torch.Generator().manual_seed(0))
            parameter.grad = torch.stack([sizes[worker] * drawn for worker in workers])
        parts = locate_packed_parts(model, workers)
        totals = Optimizer(parts, settings).update(controls, losses[list(workers)])
        return [totals, *(part.tensors() for part in parts)]

    totals, *together = updated(range(4))
    alone = [updated(range(worker, worker + 1)) for worker in range(4)]
    torch.testing.assert_close(totals, torch.cat([own[0] for own in alone], 1), equal_nan=True)
    torch.testing.assert_close(together, [x for own in alone for x in own[1:]], rtol=0, atol=0)
    assert totals[1].isfinite().tolist() == [True, True, False, False]
    for skipped in together[len(together) // 2 :]:
        assert (skipped.pop("weights") == 1).all()
        assert not any(state.any() for state in skipped.values())

import pytest
import torch

from treadle.model.decoder import Decoder
from treadle.model.steps import StepSettings
from treadle.optim.optimizer import Optimizer, total_norm
from treadle.parallel.layout import DeviceLayout
from treadle.parallel.sharding import locate_parts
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
    assert total_norm(gradients).item() == pytest.approx(exact.item(), rel=1e-5)

import pytest
import torch

import treadle
from support.runs import metrics
from support.tiny import tiny_recipe
from treadle.recipe.features import Float8
from treadle.transforms.float8 import Float8Operations


def products(multiply, rows=64, inputs=64, outputs=64):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(rows, inputs, requires_grad=True),
        torch.randn(outputs, inputs, requires_grad=True),
    )
    y = multiply(x, weight)
    return [y.detach(), *torch.autograd.grad(y, (x, weight), torch.randn(rows, outputs))]


def errors(settings, **sizes):
    ours = products(Float8Operations(Float8(**settings), emulate=True).linear, **sizes)
    exact = products(torch.nn.functional.linear, **sizes)
    return [(torch.dist(a, b) / b.norm()).item() for a, b in zip(ours, exact, strict=True)]


@pytest.mark.parametrize(
    ("settings", "of_weight_gradient"),
    [
        ({"recipe": "tensorwise"}, 0.059),
        ({"recipe": "rowwise"}, 0.039),
        ({"recipe": "rowwise_with_gw_hp"}, 0),
        ({"recipe": "tensorwise", "grad_output": {"dtype": "e4m3"}}, 0.039),
        ({"recipe": "rowwise", "grad_output": {"dtype": "e5m2"}}, 0.059),
    ],
)
def test_recipes_have_their_known_errors(settings, of_weight_gradient):
    output, _, weight_gradient = errors(settings)
    assert (output, weight_gradient) == pytest.approx((0.036, of_weight_gradient), abs=0.004)


@pytest.mark.parametrize("power_of_two", [False, True])
def test_operand_settings_give_the_scales_that_they_name(power_of_two):
    axiswise = {"granularity": "axiswise"}
    settings = Float8(
        recipe="tensorwise",
        input=axiswise,
        weight=axiswise,
        grad_output=axiswise,
        power_of_two_scales=power_of_two,
    )

    def cast(matrix):
        scale = (448 / matrix.detach().abs().amax(1, keepdim=True).double()).float()
        scale = scale.log2().floor().exp2() if power_of_two else scale
        return (matrix * scale).to(torch.float8_e4m3fn).float() / scale

    expected = products(lambda x, weight: cast(x) @ cast(weight).T)[0]
    torch.testing.assert_close(
        products(Float8Operations(settings, emulate=True).linear)[0], expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_awkward_sizes_are_padded(recipe):
    """Seen in other trainers: float8 crashes on sizes that are no multiple of 16."""
    assert max(errors({"recipe": recipe}, rows=37, inputs=50, outputs=21)) < 0.07


def test_the_filter_and_the_switch_to_higher_precision(tmp_path, capsys):
    def losses(name, float8):  # With a rate of 0, each loss depends only on its step's products.
        treadle.train(
            tiny_recipe(tmp_path, {"optimizer.lr": 0, "train.steps": 4, "float8": float8}),
            tmp_path / name,
        )
        return metrics(tmp_path / name, "loss")

    plain, healed = losses("plain", None), losses("healed", {"until": 0.5})
    assert "emulated" in capsys.readouterr().err
    assert [a == b for a, b in zip(plain, healed, strict=True)] == [False, False, True, True]
    assert losses("some", {"filter": "mlp"})[0] not in (plain[0], healed[0])
    with pytest.raises(treadle.RecipeError, match="matches no layer"):
        losses("none", {"filter": "feed_forward"})

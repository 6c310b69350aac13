import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from support.runs import metrics, tensors
from support.tiny import tiny_recipe
from treadle.parallel.slices import ParameterSlice
from treadle.recipe.features import Quantize
from treadle.recipe.model import Model
from treadle.transforms.levels import FewLevels, default_step_factor


def quantized(matrices, **settings):
    matrices_of_block = Model(width=8, layers=1).shape(8).matrices()
    specs = {spec.module.rpartition(".")[2]: spec for spec in matrices_of_block}
    parts = [
        ParameterSlice(
            replace(specs[name.rpartition(".")[2]], size=tuple(matrix.shape)),
            torch.nn.Parameter(matrix.clone()),
            (0, 0),
        )
        for name, matrix in matrices.items()
    ]
    levels = FewLevels(parts, Quantize(**settings))
    for part, matrix in zip(parts, matrices.values(), strict=True):
        part.master.copy_(matrix)
    levels.on_loaded(0)
    return [part.weight for part in parts], levels.metrics(0)


def test_the_check_value():
    weights = torch.tensor([[0.03, -0.05, 0.11, -0.41, 0, 0.07, -0.01, 0.12]])
    (values,), usage = quantized({"o_proj": weights}, levels=17)
    assert (values / torch.tensor(0.04).half()).tolist() == [[1, -1, 3, -8, 0, 2, 0, 3]]
    assert usage["clipped_share"] == 1 / 8


def test_default_steps_are_the_known_optima():
    found = [default_step_factor(levels) for levels in (3, 5, 9, 15, 17)]
    assert found == [1, 1.1, 0.67, 0.44, 0.4]


@pytest.mark.parametrize(("levels", "error", "entropy"), [(17, 0.0104, 3.68), (3, 0.2636, 1.58)])
def test_gaussian_weights_have_the_known_error(levels, error, entropy):
    weights = torch.randn(600, 600, generator=torch.Generator().manual_seed(0))
    (values,), usage = quantized({"o_proj": weights}, levels=levels)
    assert (values - weights).square().mean().item() == pytest.approx(error, rel=0.02)
    assert (usage["levels_used"], usage["level_entropy"]) == (
        levels,
        pytest.approx(entropy, abs=0.01),
    )


@given(st.integers(1, 127), st.sampled_from(["matrix", "row", 2, 4]), st.booleans())
def test_each_band_has_one_scale_and_few_values(top, scales, fused):
    torch.manual_seed(top)
    matrices = {
        n: torch.randn(rows, 64) * torch.rand(rows, 1)
        for n, rows in (("q_proj", 16), ("k_proj", 4), ("v_proj", 4))
    }
    values, _ = quantized(matrices, levels=2 * top + 1, scales=scales, fused=fused, step_factor=0.3)
    pairs = (
        [(torch.cat(list(matrices.values())), torch.cat(values))]
        if fused
        else zip(matrices.values(), values, strict=True)
    )
    for floats, result in pairs:
        bands = {"matrix": 1, "row": len(floats)}.get(scales, scales)
        for band, rounded in zip(floats.chunk(bands), result.chunk(bands), strict=True):
            step = (0.3 * band.double().abs().mean()).half().float()
            assert rounded.equal(step * (band / step).round().clamp(-top, top))


def test_quantization_starts_at_its_step_and_everything_uses_what_training_saw(tmp_path):
    recipe = tiny_recipe(
        tmp_path, {"quantize": {"levels": 5, "start_step": 4}, "checkpoint.keep_at": [3, 4]}
    )
    treadle.train(recipe, tmp_path / "run")
    treadle.train(recipe.with_overrides(["quantize=null"]), tmp_path / "float")
    losses, float_losses = metrics(tmp_path / "run", "loss"), metrics(tmp_path / "float", "loss")
    assert losses[:4] == float_losses[:4]
    assert losses[4] != float_losses[4]
    key = "0/weights/model.layers.0.mlp.up_proj.weight"
    assert [len(tensors(tmp_path / "run", step)[key].unique()) > 5 for step in (3, 4)] == [
        True,
        False,
    ]
    for name, values in treadle.load(tmp_path / "run", precision="fp32").model.named_parameters():
        assert values.equal(tensors(tmp_path / "run")[f"0/weights/{name}"])
        assert (len(values.unique()) <= 5) == ("_proj" in name)


def test_a_few_level_run_goes_on_from_another_without_moving(tmp_path):
    first = treadle.train(tiny_recipe(tmp_path, ["quantize.levels=3"]), tmp_path / "first")
    recipe = tiny_recipe(tmp_path, ["quantize.levels=3", f"model.from={tmp_path}/first"])
    assert treadle.train(recipe, tmp_path / "second").initial_val_loss == first.val_loss


def test_the_float_values_of_an_older_checkpoint_are_not_mixed_in(tmp_path):
    recipe = tiny_recipe(tmp_path, ["quantize.levels=17", "checkpoint.keep_at=[3]"])
    first = treadle.train(recipe, tmp_path / "first")
    for step in (9, 12):
        shutil.rmtree(tmp_path / f"first/checkpoints/step-{step}")
    second = treadle.train(
        recipe.with_overrides([f"model.from={tmp_path}/first"]), tmp_path / "second"
    )
    assert second.initial_val_loss == pytest.approx(first.val_loss, abs=0.01)


def test_bands_that_do_not_fit_are_named_before_launch(tmp_path):
    with pytest.raises(treadle.RecipeError, match="7 bands do not divide the 32 rows"):
        treadle.train(tiny_recipe(tmp_path, ["quantize.scales=7"]), tmp_path / "run")


@pytest.mark.parametrize("settings", [{"fused": True}, {"scales": "row"}, {"scales": 2}])
def test_a_gpus_stacks_give_what_single_matrices_do(monkeypatch, settings):
    rows = {"q": 8, "k": 4, "v": 4, "o": 8, "gate": 8, "up": 8, "down": 8}
    torch.manual_seed(0)
    matrices = {f"{name}_proj": torch.randn(n, 8) * torch.rand(n, 1) for name, n in rows.items()}
    expected = quantized(matrices, levels=17, **settings)
    monkeypatch.setattr("treadle.transforms.levels._STACK_ELEMENTS", {"cpu": 200})
    torch.testing.assert_close(quantized(matrices, levels=17, **settings), expected, rtol=0, atol=0)

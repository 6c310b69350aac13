"""GGUF files as the `gguf` package reads them. test_llama_cpp.py runs them."""

import gguf
import numpy as np
import pytest
from gguf.quants import dequantize
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, models, pre_tokenizers

from support.models import STRETCHED, edit_json, small_bpe, write_tiny_model
from treadle.errors import InputError
from treadle.formats.export import export
from treadle.formats.find import find_model
from treadle.formats.gguf.blocks import MOST_LEVELS, pack_few_level, recover_grid

WIDE = {"width": 256, "head_dim": 64, "ffn": 256, "layers": 1}


def export_gguf(source, **options):
    done = export(source, source.with_suffix(".gguf"), format="gguf", **options)
    return done, {tensor.name: tensor for tensor in gguf.GGUFReader(done.path).tensors}


@given(st.sampled_from(list(MOST_LEVELS)), st.integers(0, 2**32), st.data())
def test_packed_codes_decode_to_exactly_the_weights(kind, seed, data):
    largest = data.draw(st.integers(1, MOST_LEVELS[kind] // 2))
    rng = np.random.default_rng(seed)
    codes = rng.integers(-largest, largest + 1, (8, 512))
    codes[0] = 0
    codes[1] = rng.choice([-largest, largest], 512)
    codes[2, np.abs(codes[2]) <= largest // 2] = 0
    codes[3, :256] = 0
    steps = (10 ** rng.uniform(-7, 2, (8, 1))).astype(np.float16)
    matrix = steps.astype(np.float32) * codes.astype(np.float32)
    packed = pack_few_level("w", matrix, 2 * largest + 1, kind)
    assert np.array_equal(dequantize(packed, kind), matrix)


@pytest.mark.parametrize("row", [[0.1, 0.2], [1, 9], [1, 1.0001], [1, np.nan]])
def test_weights_off_the_grid_are_refused(row):
    with pytest.raises(InputError, match="row 1 of w is not"):
        recover_grid("w", np.array([[1, 2], row], np.float32), 17)


@pytest.mark.parametrize(
    ("levels", "asked", "chosen", "bits"),
    [
        (3, "auto", "TQ1_0", 1.6875),
        (3, "tq2_0", "TQ2_0", 2.0625),
        (15, "auto", "Q4_0", 4.5),
        (17, "auto", "Q5_0", 5.5),
        (17, "Q8_0", "Q8_0", 8.5),
        (33, "auto", "Q8_0", 8.5),
    ],
)
def test_a_few_level_model_reads_back_exactly(tmp_path, levels, asked, chosen, bits):
    source = write_tiny_model(tmp_path / "m", levels=levels, shape=WIDE | {"qk_norm": True})
    done, tensors = export_gguf(source, type=asked)
    assert done.bits_per_weight == bits
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    model = find_model(source)
    matrices = [name for name in model.shape.tensors() if "_proj" in name]
    assert len(matrices) == 7
    for name in matrices:
        stored = tensors[names.get_name(name, [".weight"])]
        assert (stored.tensor_type.name, 8 * stored.n_bytes / stored.n_elements) == (chosen, bits)
        assert np.array_equal(
            dequantize(stored.data, stored.tensor_type), model.weights().read(name)
        )


@pytest.mark.parametrize(
    ("levels", "asked", "ffn", "main", "down"),
    [
        (3, "auto", 96, "TQ1_0", "Q4_0"),
        (17, "auto", 100, "Q5_0", "F32"),
        (None, "q4_0", 100, "Q4_0", "F16"),
    ],
)
def test_rows_that_are_not_whole_blocks_take_the_next_type(
    tmp_path, capsys, levels, asked, ffn, main, down
):
    source = write_tiny_model(tmp_path / "m", levels=levels, shape=WIDE | {"ffn": ffn})
    tensors = export_gguf(source, type=asked)[1]
    assert tensors["blk.0.ffn_up.weight"].tensor_type.name == main
    assert tensors["blk.0.ffn_down.weight"].tensor_type.name == down
    assert f"rows of {ffn} as {down}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "asked", "named"),
    [
        ({"levels": 17}, "q4_0", "q5_0, q8_0, f32 to hold this model's 17 levels"),
        ({"levels": 17}, "f16", "17 levels"),
        ({}, "tq1_0", "for a float model"),
        ({}, "q4_k_m", "not q4_k_m"),
        (
            {"shape": STRETCHED | {"qk_norm": True}},
            "auto",
            "no qwen3 model with the rope_scaling llama3",
        ),
    ],
)
def test_what_gguf_cannot_hold_is_refused(tmp_path, model, asked, named):
    with pytest.raises(InputError, match=named):
        export_gguf(write_tiny_model(tmp_path / "m", **model), type=asked)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_float_model_that_claims_levels_is_refused(tmp_path):
    source = write_tiny_model(tmp_path / "m")
    edit_json(source / "config.json", treadle={"format_version": 1, "levels": 17})
    with pytest.raises(InputError, match="not on such a grid"):
        export_gguf(source)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_tokenizers_with_rules_that_llama_cpp_lacks_are_refused(tmp_path):
    split, words = small_bpe(), small_bpe()
    split.backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(r"\w+"), "isolated")
    words.backend.model = models.WordLevel(words.backend.get_vocab(), "a")
    for named, tokenizer in (("does not split", split), ("WordLevel", words)):
        with pytest.raises(InputError, match=named):
            export_gguf(write_tiny_model(tmp_path / named, tokenizer))


def test_without_llama_cpp_verification_says_so(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    source = write_tiny_model(tmp_path / "m", levels=17)
    command = ("export", source, "--format", "gguf", "--out", tmp_path / "m.gguf", "--verify")
    result = cli(*command, "--json").json
    assert (result["verified"], result["max_weight_difference"]) == (None, 0)
    assert "not on the PATH" in cli(*command).out

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.models import (
    SHAPES,
    STRETCHED,
    edit_json,
    gap_to_transformers,
    our_logits,
    probe,
    random_weights,
    small_bpe,
    tiny_shape,
    write_tiny_model,
)
from treadle.errors import InputError
from treadle.formats.export import export
from treadle.formats.find import find_model
from treadle.formats.hugging_face.verify import verify_folder
from treadle.formats.hugging_face.writer import write_model
from treadle.formats.verification import SAMPLE_TEXT
from treadle.text.chat import ensure_chat_template

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_shape_has_our_logits_in_transformers_and_reads_back(tmp_path, shape):
    """Seen in other trainers: transformers 4 ignores the rotary settings that version 5 reads."""
    folder = write_tiny_model(tmp_path / "m", shape=shape, context=4096, shard_bytes=100_000)
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert gap_to_transformers(folder) < 1e-4
    model = find_model(folder)
    assert model.shape == tiny_shape(**shape)
    weights = model.weights()
    assert all(weights.read(name).equal(t) for name, t in random_weights(model.shape).items())


def test_rope_settings_are_written_under_the_keys_of_transformers_4(tmp_path):
    """Seen in other trainers: transformers 4 ignores the rotary settings that version 5 reads."""
    folder = write_tiny_model(tmp_path / "m", shape=STRETCHED)
    config = json.loads((folder / "config.json").read_text())
    assert config["rope_theta"] == 5e5
    assert config["rope_scaling"] == {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }


UNDER_VERSION_4 = """
import sys, torch, transformers
from safetensors.torch import load_file
assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    given = load_file(folder + ".safetensors")
    tokens = given["tokens"]
    logits = model(tokens, torch.ones_like(tokens), position_ids=given["positions"]).logits
    ids = transformers.AutoTokenizer.from_pretrained(folder)("Größe 水車")["input_ids"]
    assert ids == given["ids"].tolist()
    print((logits - given["logits"]).abs().max().item())
"""


@pytest.mark.acceptance
def test_transformers_4_has_our_logits_at_long_positions(tmp_path):
    """Seen in other trainers: transformers 4 ignores the rotary settings that version 5 reads."""
    side = tmp_path / "side"
    packages = ["transformers>=4.57,<5", "huggingface-hub>=0.34,<1", "tokenizers>=0.22,<0.23"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", side]
    subprocess.run([*install, *packages], check=True)
    tokenizer, (tokens, positions) = small_bpe(), probe(131_072)
    for name, shape in SHAPES.items():
        folder = write_tiny_model(tmp_path / name, tokenizer, shape=shape, context=131_072)
        given = {"tokens": tokens, "positions": positions}
        given["logits"] = our_logits(folder, tokens, positions)
        given["ids"] = torch.tensor(tokenizer.encode("Größe 水車"))
        save_file(given, tmp_path / f"{name}.safetensors")
    # Packages that are installed for transformers 5 would break version 4 as it imports them.
    hidden = "import sys; sys.modules.update(kernels=None, torchao=None, accelerate=None)"
    done = subprocess.run(
        [sys.executable, "-c", hidden + UNDER_VERSION_4, *(tmp_path / name for name in SHAPES)],
        env=os.environ | {"PYTHONPATH": str(side)},
        stdout=subprocess.PIPE,
        check=True,
    )
    gaps = dict(zip(SHAPES, map(float, done.stdout.split()), strict=True))
    print(gaps)
    assert max(gaps.values()) < 1e-4


@pytest.mark.parametrize("template", [None, CHATML], ids=["default", "chatml"])
def test_an_export_keeps_the_template_the_stop_and_the_sampling_settings(cli, tmp_path, template):
    import transformers

    tokenizer = ensure_chat_template(small_bpe().with_chat_template(template))
    source = write_tiny_model(tmp_path / "m", tokenizer, sampling={"do_sample": True, "top_p": 0.9})
    out = tmp_path / "new folder" / "hf"
    result = cli("export", source, "--format", "hf", "--out", out, "--verify", "--json").json
    assert result["verified"]
    assert result["max_logit_difference"] < 1e-4
    assert any("a chat" in finding for finding in result["verification"]["findings"])
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template
    generation = transformers.GenerationConfig.from_pretrained(out)
    stops = [tokenizer.eos_id, tokenizer.special_tokens["<|im_end|>"]]
    assert generation.eos_token_id == (stops if template else stops[0])
    assert generation.top_p == 0.9


def test_the_type_is_the_stored_one_unless_another_is_asked_for(tmp_path):
    source = write_tiny_model(tmp_path / "m", dtype="bf16")
    for asked, dtype in (("auto", torch.bfloat16), ("f16", torch.float16), ("FP32", torch.float32)):
        assert export(source, tmp_path / "out", type=asked, verify=True).verification.passed
        assert {t.dtype for t in load_file(tmp_path / "out/model.safetensors").values()} == {dtype}
    with pytest.raises(InputError, match="f32 or bf16 or f16"):
        export(source, tmp_path / "out", type="q4_0")


def test_a_few_level_model_stays_on_its_grid(tmp_path):
    source = write_tiny_model(tmp_path / "m", levels=17)
    export(source, tmp_path / "out")
    assert find_model(tmp_path / "out").levels == 17
    with pytest.raises(InputError, match="to hold 17 levels exactly"):
        export(source, tmp_path / "out", type="bf16")


@pytest.mark.parametrize("damage", [{"rope_scaling": None}, {"tie_word_embeddings": False}])
def test_verification_notices_a_wrong_export(tmp_path, damage):
    model = find_model(write_tiny_model(tmp_path / "m", shape=STRETCHED))
    out = export(tmp_path / "m", tmp_path / "out").path
    edit_json(out / "config.json", **damage)
    outcome = verify_folder(out, model, model.load_tokenizer(), torch.float32, SAMPLE_TEXT)
    assert outcome.passed is False


@pytest.mark.parametrize(("value", "named"), [(1e6, "too large"), (torch.nan, "not finite")])
def test_values_that_the_type_cannot_hold_are_refused(tmp_path, value, named):
    weights = random_weights(tiny_shape())
    weights["model.norm.weight"][3] = value
    with pytest.raises(InputError, match=named):
        write_model(tmp_path, tiny_shape(), weights, small_bpe(), context=8, dtype="fp16")

"""Mixtures of experts as their makers release them."""

import gc
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from support.families import their_model, write_family
from support.models import edit_json
from support.paths import reference
from treadle.errors import InputError
from treadle.formats.find import find_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the capital of France? Answer in one sentence."


def logits(loaded, tokens):
    return loaded.model.logits(loaded.model.hidden(tokens))


def test_gpt_oss_is_read_from_mxfp4_as_transformers_unpacks_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in ("packed", "plain"):
        write_family(tmp_path / name, "gpt_oss")
    plain = load_file(tmp_path / "plain/model.safetensors")
    packed = dict(plain)
    for name in [name for name, tensor in plain.items() if tensor.dim() == 3]:
        experts, inputs, outputs = packed.pop(name).shape
        size = (experts, outputs, inputs // 32)
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*size, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 124, size, dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    save_file(plain, tmp_path / "plain/model.safetensors", {"format": "pt"})
    save_file(packed, tmp_path / "packed/model.safetensors")
    edit_json(tmp_path / "packed/config.json", quantization_config={"quant_method": "mxfp4"})

    tokens = torch.arange(40)[None]
    expected = their_model(tmp_path / "plain")(tokens).logits
    found = logits(treadle.load(tmp_path / "packed", "cpu", "fp32"), tokens)
    exported = their_model(treadle.export(tmp_path / "packed", tmp_path / "out", type="f32").path)
    torch.testing.assert_close([found, exported(tokens).logits], [expected] * 2, atol=1e-4, rtol=0)

    del packed[f"{name}_scales"]
    save_file(packed, tmp_path / "packed/model.safetensors")
    with pytest.raises(InputError, match=f"{name}_scales"):
        find_model(tmp_path / "packed").weights()


@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "qwen3_next", "granitemoehybrid", "qwen2_moe"]
)
def test_hybrids_latent_attention_and_shared_experts_are_refused_by_name(tmp_path, model_type):
    import transformers

    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"model_type is {model_type}, which treadle does not"):
        find_model(tmp_path)


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_granite_gives_transformers_logits():
    """The two take turns in memory."""
    import transformers

    loaded = treadle.load(GRANITE, "cpu", "fp32")
    text = reference("data/text/emma.txt").read_text(encoding="utf-8")[20_000:20_400]
    tokens = torch.tensor([loaded.prompt_ids(text)])
    found = logits(loaded, tokens)
    del loaded
    gc.collect()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(tokens).logits
    print(f"Logits up to {expected.abs().max():.0f} differ by {(found - expected).abs().max():.1e}")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_granite_learns_under_lora_and_answers_in_llama_cpp(tmp_path, cli):
    def run(*arguments):
        outcome = cli(*arguments)
        assert outcome.code == 0, outcome.err
        return outcome

    out, file = tmp_path / "run", tmp_path / "granite.gguf"
    short = ["lora.rank=4", "train.steps=6", "train.batch_size=4", "logging.samples=0"]
    run(
        "finetune",
        GRANITE,
        reference("data/gsm8k/train.jsonl"),
        *short,
        "--limit",
        60,
        "--out",
        out,
    )
    task = ["--task", f"loss={out}/held_out.jsonl", "--json"]
    before, after = (run("eval", model, *task).json["loss"]["loss"] for model in (GRANITE, out))
    run("export", out, "--format", "gguf", "--type", "f16", "--out", file)
    chat = ["--jinja", "--single-turn", "--no-display-prompt", "-p", QUESTION]
    settings = ["--temp", "0", "-n", "24", "-c", "512", "-t", "1"]
    answer = subprocess.check_output(["llama-completion", "-m", file, *chat, *settings], text=True)
    print(f"Held-out loss {before:.3f} before and {after:.3f} after. llama.cpp: {answer}")
    assert after < before - 0.05
    assert "Paris" in answer

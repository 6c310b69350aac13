import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from support.corpora import prose
from support.models import (
    edit_json,
    gap_to_transformers,
    small_bpe,
    write_published_model,
    write_tiny_model,
)
from support.tiny import write_corpus
from support.tokenizer_folders import CHATML, qwen, write_tokenizer
from treadle.errors import InputError
from treadle.formats.export import export
from treadle.formats.verification import SAMPLE_TEXT
from treadle.text.tokenizer import load_tokenizer

TEMPLATES = {"default": CHATML, "rag": "{{ documents }}"}
GENERATION = {
    "do_sample": True,
    "min_p": 0.05,
    "max_new_tokens": 99,
    "pad_token_id": 3,
    "eos_token_id": [260, 256],
}


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def published(folder, family="mistral", **config):
    """A bf16 model with the settings that a publisher adds."""
    write_published_model(folder, family)
    weights = load_file(folder / "model.safetensors")
    save_file({n: t.bfloat16() for n, t in weights.items()}, folder / "model.safetensors")
    others = {"pad_token_id": 3, "attention_dropout": 0.1, "max_position_embeddings": 32768}
    edit_json(folder / "config.json", **others | config)
    edit_json(folder / "generation_config.json", **GENERATION)
    edit_json(
        folder / "tokenizer_config.json",
        model_max_length=32768,
        additional_special_tokens=["<cite>"],
        chat_template=[{"name": name, "template": text} for name, text in TEMPLATES.items()],
    )
    return folder


def tuned(base, run):
    values = {
        "model": {"from": str(base)},
        "data": {"seq_len": 32, "sources": {"text": str(write_corpus(base.parent / "text.jsonl"))}},
        "train": {"steps": 2, "batch_size": 2, "precision": "fp32", "compile": False},
        "logging": {"samples": 0, "report": False},
    }
    treadle.train(treadle.Recipe.from_dict(values), run)
    return run


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("llama3.2", {}),
    ],
)
def test_exports_keep_what_training_did_not_change(tmp_path, family, config):
    from transformers import AutoConfig, AutoTokenizer

    base = published(tmp_path / "base", family, **config)
    run = tuned(base, tmp_path / "run")
    sources = {"base": base, "run": run, "checkpoint": run / "checkpoints/step-2"}
    exports = [export(path, tmp_path / f"of-{name}").path for name, path in sources.items()]
    expected = AutoConfig.from_pretrained(base).to_dict()
    for key in ("_name_or_path", "dtype", "transformers_version"):
        del expected[key]
    for folder in (run / "model", *exports):
        found = AutoConfig.from_pretrained(folder).to_dict()
        assert {key: found[key] for key in expected} == expected
        assert read(folder, "generation_config").items() >= GENERATION.items()
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.model_max_length, tokenizer.chat_template) == (32768, TEMPLATES)
        assert tokenizer("e\u0301").input_ids == [*"e\u0301".encode()]
        assert "<cite>" in tokenizer.all_special_tokens
        types = {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}
        assert types == {torch.bfloat16 if folder in exports else torch.float32}


def test_a_gguf_file_keeps_further_templates_and_the_sampling_settings(tmp_path):
    from gguf import GGUFReader

    out = export(published(tmp_path / "base"), tmp_path / "m.gguf", format="gguf").path
    fields = {name: field.contents() for name, field in GGUFReader(out).fields.items()}
    assert fields["tokenizer.chat_template"] == CHATML
    assert fields["tokenizer.chat_template.rag"] == TEMPLATES["rag"]
    assert fields["general.sampling.min_p"] == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("is_qwens", "heads", "kind"), [(False, 4, "llama"), (False, 6, "qwen2"), (True, 4, "qwen2")]
)
def test_a_model_with_qkv_bias_tokenizes_as_it_was_trained(tmp_path, is_qwens, heads, kind):
    from transformers import AutoTokenizer

    ours = load_tokenizer(write_tokenizer(tmp_path / "t", qwen, {})) if is_qwens else small_bpe()
    folder = write_tiny_model(tmp_path / "m", ours, shape={"qkv_bias": True, "heads": heads})
    text, theirs = SAMPLE_TEXT + prose(5) + " e\u0301", AutoTokenizer.from_pretrained(folder)
    assert theirs(text).input_ids == ours.encode(text) == load_tokenizer(folder).encode(text)
    assert (len(theirs), read(folder, "config")["model_type"]) == (ours.vocab_size, kind)
    assert gap_to_transformers(folder) < 1e-4


@pytest.mark.parametrize(
    ("file", "has_weights"),
    [
        ("adapter_config.json", True),
        ("adapter_model.safetensors", True),
        ("lora.safetensors", False),
    ],
)
def test_an_adapter_that_is_not_a_folder_of_pefts_is_refused(tmp_path, file, has_weights):
    folder = write_tiny_model(tmp_path / "m") if has_weights else tmp_path
    (folder / file).write_text("{}")
    with pytest.raises(InputError, match=rf"holds an adapter \({file}\)"):
        treadle.load(folder)

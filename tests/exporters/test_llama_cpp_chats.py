import json

import pytest

from support.models import llama_cpp, need_llama_cpp, write_tiny_model
from support.questions import LLAMA_STYLE, chat, chat_tokenizer
from support.tokenizer_folders import CHATML, SIZE, declared, pieces, write_tokenizer
from treadle.formats.export import export
from treadle.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.external

SETTINGS = {
    "tokenizer_class": "LlamaTokenizer",
    "eos_token": "<|im_end|>",
    "chat_template": CHATML,
    **declared(SIZE, "<|im_end|>", "<|im_start|>"),
}


def verified(folder, tokenizer):
    need_llama_cpp()
    source = write_tiny_model(folder / "m", tokenizer, shape={"layers": 1})
    return export(source, folder / "m.gguf", format="gguf", verify=True).verification


@pytest.mark.parametrize(
    "settings",
    [
        {"legacy": False},
        {"legacy": True},
        {"add_prefix_space": False},
        {"add_bos_token": True},
        {"add_bos_token": True, "chat_template": "{{ bos_token }}" + CHATML},
    ],
    ids=["first space", "all spaces", "no space", "no BOS in chats", "BOS in chats"],
)
def test_a_chat_has_the_ids_of_transformers(tmp_path, settings):
    from transformers import AutoTokenizer

    folder = write_tokenizer(tmp_path / "t", pieces, SETTINGS | settings)
    outcome = verified(tmp_path, load_tokenizer(folder))
    assert outcome.passed, outcome.problems
    assert sum("chat" in finding for finding in outcome.findings) == 2
    theirs, turns = AutoTokenizer.from_pretrained(folder), chat("the mill", "the river", "and?")
    text = theirs.apply_chat_template(turns, tokenize=False).removeprefix("<s>")
    (tmp_path / "text").write_text(text)
    options = ("-m", tmp_path / "m.gguf", "-f", tmp_path / "text", "--ids", "--no-escape")
    ids = json.loads(llama_cpp("llama-tokenize", *options))
    assert ids == theirs.apply_chat_template(turns).input_ids


@pytest.mark.parametrize(
    "settings",
    [
        {"chat_template": "the chat:" + CHATML},
        {"chat_template": CHATML + "{{ [1, 2] | sum }}{{ 10 ** 2 }}"},
    ],
    ids=["spaces", "a template beyond llama.cpp"],
)
def test_a_chat_that_llama_cpp_reads_otherwise_fails_the_verification(cli, tmp_path, settings):
    need_llama_cpp()
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "t", pieces, SETTINGS | settings))
    source = write_tiny_model(tmp_path / "m", tokenizer, shape={"layers": 1})
    done = cli("export", source, "--format", "gguf", "--out", tmp_path / "m.gguf", "--verify")
    assert done.code == 1
    assert "chat" in done.out or "llama-completion failed" in done.err


@pytest.mark.parametrize("format", ["gguf", "hf"])
def test_todays_date_in_a_template_is_no_failure(tmp_path, format):
    need_llama_cpp()
    source = write_tiny_model(tmp_path / "m", chat_tokenizer(LLAMA_STYLE), shape={"layers": 1})
    outcome = export(source, tmp_path / "out", format=format, verify=True).verification
    assert outcome.passed, outcome.problems

import json

import pytest

from support.corpora import prose
from support.models import edit_json
from support.tokenizer_folders import (
    CHATML,
    SIZE,
    declared,
    gpt2,
    pieces,
    pieces_as_json,
    qwen,
    qwen_merges,
    write_tokenizer,
)
from treadle.errors import InputError
from treadle.text.tokenizer import load_tokenizer

TEXTS = [
    prose(3, seed=7),
    " the start is a space  and é 12",
    "<|im_start|>user\nthe mill <|im_end|> the<|im_end|>\n",
    "<s>the</s> the <cite>the</cite> <spare>the<pad><|endoftext|>a",
]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
ENDS = {"eos_token": "<|im_end|>"}
CHAT = declared(SIZE, "<|im_end|>", "<|im_start|>") | ENDS
BESIDE_LLAMAS = {"additional_special_tokens": ["</s>"]}
IDS = {"added_tokens": {"<|im_start|>": SIZE + 1, "<|im_end|>": SIZE, "<cite>": SIZE + 2}}
MISTRAL = {"config": {"model_type": "mistral"}}
FOLDERS = {
    "pieces, declared": (pieces, LLAMA | CHAT, {}),
    "pieces, added_tokens.json": (pieces, LLAMA | ENDS, IDS),
    "pieces, legacy": (pieces, LLAMA | CHAT | {"legacy": True, "add_bos_token": True}, {}),
    "pieces, no space": (pieces, LLAMA | CHAT | {"add_prefix_space": False}, {}),
    "mistral's pieces": (pieces, LLAMA | CHAT | {"add_bos_token": True}, MISTRAL),
    "mistral's pieces, not legacy": (pieces, LLAMA | CHAT | {"legacy": False}, MISTRAL),
    "mistral's pieces, added_tokens.json": (pieces, LLAMA | ENDS, MISTRAL | IDS),
    "a renamed piece": (pieces, LLAMA | declared(3, "<|im_end|>") | ENDS, MISTRAL),
    "llama's json": (pieces_as_json, LLAMA | CHAT | BESIDE_LLAMAS | {"legacy": False}, {}),
    "llama's json, legacy": (pieces_as_json, LLAMA | CHAT | BESIDE_LLAMAS | {"legacy": True}, {}),
    "llama's json, no space": (pieces_as_json, LLAMA | {"add_prefix_space": False}, {}),
    "mistral's json": (pieces_as_json, LLAMA | CHAT | {"legacy": False}, MISTRAL),
    "bytes under llama's class": (gpt2, LLAMA | CHAT | {"bos_token": None, "unk_token": None}, {}),
    "stripping": (gpt2, GENERIC | declared(SIZE, "<|im_end|>", lstrip=True, rstrip=True), {}),
    "other flags": (gpt2, GENERIC | declared(0, "<|endoftext|>", single_word=True), {}),
    "not special": (gpt2, GENERIC | declared(SIZE, "<cite>", special=False), {}),
    "only named": (
        gpt2,
        GENERIC | ENDS | {"pad_token": "<pad>", "additional_special_tokens": ["<cite>"]},
        {},
    ),
    "named as in version 5": (gpt2, GENERIC | {"extra_special_tokens": ["<cite>"]} | ENDS, {}),
    "under own names": (gpt2, GENERIC | {"extra_special_tokens": {"x_token": "<cite>"}}, {}),
    "special_tokens_map.json": (
        gpt2,
        GENERIC | {"eos_token": "<|endoftext|>"},
        {"special_tokens_map": {"eos_token": {"content": "<|im_end|>", "lstrip": True}}},
    ),
    "a prefix space": (gpt2, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
    "qwen": (qwen, {"tokenizer_class": "Qwen2Tokenizer"} | CHAT, {}),
    "qwen with a space": (
        qwen,
        {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True},
        {},
    ),
    "vocab.json": (qwen_merges, {"tokenizer_class": "Qwen2Tokenizer"} | CHAT, {}),
}


@pytest.mark.parametrize(("write", "settings", "files"), FOLDERS.values(), ids=FOLDERS)
def test_ids_are_those_of_auto_tokenizer_also_after_saving(
    tmp_path, capsys, write, settings, files
):
    from transformers import AutoTokenizer

    folder = write_tokenizer(tmp_path / "given", write, settings, **files)
    ours = load_tokenizer(folder)
    ours.save(tmp_path / "saved")
    again = load_tokenizer(tmp_path / "saved")
    assert capsys.readouterr().err == ""
    assert (again.fingerprint, again.cache_key) == (ours.fingerprint, ours.cache_key)
    for theirs in map(AutoTokenizer.from_pretrained, (folder, tmp_path / "saved")):
        assert ours.vocab_size == len(theirs)
        assert theirs.eos_token_id in (ours.eos_id, None)
        for text in TEXTS:
            assert ours.opening_ids + ours.encode_with_specials(text) == theirs(text).input_ids
        assert ours.encode_batch(TEXTS[:2]) == theirs(TEXTS[:2], add_special_tokens=False).input_ids


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"do_lower_case": True, "sp_model_kwargs": {}}, "does not use do_lower_case."),
        ({"auto_map": {"AutoTokenizer": ["own.Own", None]}}, "does not use auto_map."),
        ({"tokenizer_class": "OwnTokenizer"}, "does not know the class OwnTokenizer"),
        ({"tokenizer_class": "Qwen2Tokenizer"}, "the rules of Qwen2Tokenizer"),
        ({"add_prefix_space": True}, "add_prefix_space is not used"),
        ({"add_bos_token": True, "bos_token": "<s>"}, "add_bos_token is not used"),
        ({"add_eos_token": True}, "add_eos_token is not used"),
        (declared(SIZE + 5, "<cite>"), f"declared as id {SIZE + 5}, but the vocabulary makes it"),
    ],
)
def test_a_setting_that_is_not_used_is_named(tmp_path, capsys, settings, named):
    load_tokenizer(write_tokenizer(tmp_path, gpt2, GENERIC | settings))
    assert named in capsys.readouterr().err


def test_bpe_dropout_is_switched_off(tmp_path, capsys):
    plain = load_tokenizer(write_tokenizer(tmp_path, gpt2, GENERIC))
    model = json.loads(plain.backend.to_str())["model"]
    edit_json(tmp_path / "tokenizer.json", model=model | {"dropout": 0.5})
    assert load_tokenizer(tmp_path).encode(TEXTS[0]) == plain.encode(TEXTS[0])
    assert "dropout" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"split_special_tokens": True, "chat_template": CHATML}, "split_special_tokens"),
        ({"added_tokens_decoder": {"first": {"content": "a"}}}, "added_tokens_decoder"),
        ({"added_tokens_decoder": ["a"]}, "added_tokens_decoder"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(tmp_path, settings, named):
    with pytest.raises(InputError, match=named):
        load_tokenizer(write_tokenizer(tmp_path, gpt2, GENERIC | settings))


def test_a_saved_copy_keeps_the_other_settings_and_templates(tmp_path):
    from transformers import AutoTokenizer

    settings = {"model_max_length": 777, "padding_side": "left", "mask_token": "<mask>"}
    listed = {"additional_special_tokens": ["<cite>"]}
    folder = write_tokenizer(tmp_path / "given", gpt2, GENERIC | settings | listed)
    (folder / "chat_template.jinja").write_text(CHATML)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    load_tokenizer(folder).save(tmp_path / "once")
    load_tokenizer(tmp_path / "once").save(tmp_path / "twice")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "twice")
    assert {key: getattr(theirs, key) for key in settings} == settings
    assert "<cite>" in theirs.all_special_tokens
    assert theirs.chat_template == {"default": CHATML, "tool_use": "{{ tools }}"}

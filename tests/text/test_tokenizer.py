import base64
import json
import subprocess
import sys
import zipfile

import pytest
import sentencepiece
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from support.corpora import BYTES, prose
from treadle.data.preparing.passages import cut_document
from treadle.data.preparing.shard_writer import Encoder
from treadle.errors import InputError
from treadle.text.bpe import learn_bpe
from treadle.text.byte_level import LLAMA3_PATTERN, spell
from treadle.text.tokenizer import load_tokenizer

SAMPLES = [
    prose(20, seed=7),
    "  two  spaces\tand a tab \n",
    "Unseen: Ωμέγα 🙂 \x00",
    "<s> </s> <unk> <|endoftext|> <|eot_id|> <0x41> a<tool>b",
    "",
]
LLAMA_2 = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


@pytest.fixture(scope="module")
def trained():
    return learn_bpe([prose(400)], 400)


def train_sentencepiece(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*prose(400).splitlines(), *["< s / u >"] * 20]),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=380,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return folder / "tokenizer.model"


@given(text=st.text())
def test_any_text_comes_back_and_its_bytes_are_counted(trained, text):
    for tokenizer in (BYTES, trained):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert tokenizer.token_bytes()[ids].sum() == len(text.encode())


def test_special_looking_text_stays_text(trained):
    assert trained.eos_id not in trained.encode("a<|endoftext|>b")
    assert trained.eos_id in trained.encode_with_specials("a<|endoftext|>b")
    assert trained.token_bytes()[trained.eos_id] == 0


@pytest.mark.parametrize("kind", ["bytes", "trained", "sentencepiece"])
def test_a_saved_tokenizer_reloads_here_and_in_transformers(kind, trained, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = {"bytes": BYTES, "trained": trained}.get(kind) or load_tokenizer(
        train_sentencepiece(tmp_path, **LLAMA_2)
    )
    tokenizer.with_chat_template("{{ messages }}").save(tmp_path / "saved")
    again, theirs = (
        load_tokenizer(tmp_path / "saved"),
        AutoTokenizer.from_pretrained(tmp_path / "saved"),
    )
    assert (again.fingerprint, again.bos_id) == (tokenizer.fingerprint, tokenizer.bos_id)
    assert again.eos_id == theirs.eos_token_id == tokenizer.eos_id
    assert again.chat_template == theirs.chat_template == "{{ messages }}"
    bos = [tokenizer.bos_id] * (kind == "sentencepiece")
    for text in SAMPLES[:3]:
        assert again.encode(text) == tokenizer.encode(text)
        assert theirs(text).input_ids == bos + tokenizer.encode(text)


def test_fingerprints_differ_between_tokenizers_of_one_size(trained):
    other = learn_bpe([prose(400).upper()], 400)
    assert other.vocab_size == trained.vocab_size == 400
    assert other.fingerprint != trained.fingerprint


@pytest.mark.parametrize(
    "options",
    [
        LLAMA_2,
        LLAMA_2 | {"user_defined_symbols": ["<tool>"], "add_dummy_prefix": False},
        {"model_type": "bpe"},
        {"model_type": "unigram"},
        {"model_type": "unigram", "byte_fallback": True},
    ],
)
def test_sentencepiece_models_encode_as_sentencepiece_does(options, tmp_path):
    path = train_sentencepiece(tmp_path, **options)
    ours, theirs = load_tokenizer(path), sentencepiece.SentencePieceProcessor(str(path))
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_id(), theirs.eos_id())
    for text in SAMPLES:
        mine, expected = ours.encode(text), theirs.encode(text)
        if options["model_type"] == "unigram":  # Orders of the same pieces tie in score.
            mine, expected = sorted(mine), sorted(expected)
        assert mine == expected


def test_rank_files_encode_as_tiktoken_does(trained, tmp_path):
    byte_of = {spell(bytes([byte])): byte for byte in range(256)}
    vocab = trained.backend.get_vocab(with_added_tokens=False)
    ranks = {bytes(byte_of[letter] for letter in token): id_ for token, id_ in vocab.items()}
    path = tmp_path / "tokenizer.model"
    path.write_bytes(b"".join(b"%s %d\r\n" % (base64.b64encode(t), n) for t, n in ranks.items()))
    ours = load_tokenizer(tmp_path)
    theirs = tiktoken.Encoding(
        "t", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    assert ours.encode_batch(SAMPLES) == [theirs.encode(text) for text in SAMPLES]
    assert (ours.bos_id, ours.vocab_size) == (len(ranks), len(ranks) + 256)
    assert ours.special_tokens["<|eot_id|>"] == len(ranks) + 9


@pytest.mark.parametrize("kind", ["trained", "gpt-2", "llama-2", "unigram"])
def test_a_long_document_has_the_same_tokens_in_passages_as_whole(kind, trained, tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    if kind == "gpt-2":
        gpt2 = ByteLevelBPETokenizer()
        gpt2.train_from_iterator([prose(400)], 400, show_progress=False)
        gpt2.save(str(tmp_path / "tokenizer.json"))
    elif kind == "trained":
        trained.save(tmp_path)
    else:
        train_sentencepiece(tmp_path, **LLAMA_2 if kind == "llama-2" else {})
    tokenizer, text = load_tokenizer(tmp_path), prose(1500)
    passages = list(cut_document([text]))
    pieces = Encoder(tokenizer, None, None).encode(passages)
    assert len(passages) > 10
    joined, whole = [id_ for ids in pieces for id_ in ids], tokenizer.encode(text)
    assert sorted(joined) == sorted(whole) if kind == "unigram" else joined == whole


def test_stop_ids_come_from_the_generation_config_and_survive_saving(trained, tmp_path):
    trained.save(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [399, 397]}))
    load_tokenizer(tmp_path).save(tmp_path / "copy")
    assert load_tokenizer(tmp_path / "copy").stop_ids == (397, 399)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b'{"model": ', "not a valid tokenizer.json"),
        ("tokenizer.model", b"\x80\x04 a pickle", "not a tokenizer.json, a SentencePiece"),
        ("tokenizer.model", b"IQ== 0\noops\n", "line 2"),
        ("tokenizer.model", b"IQ== 0\n", "lacks some ranks"),
        ("notes.txt", b"", "holds no tokenizer"),
    ],
)
def test_bad_files_are_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_tokenizer(tmp_path)


@pytest.mark.external
def test_llama_3s_own_ranks_give_the_check_value(tmp_path):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "llama-models==0.3.0"]
    subprocess.run([*download, "--dest", tmp_path], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        tokenizer = load_tokenizer(wheel.extract("llama_models/llama3/tokenizer.model", tmp_path))
    assert tokenizer.encode("Hello world 12345!") == [9906, 1917, 220, 4513, 1774, 0]
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (128256, 128000, 128001)
    assert tokenizer.special_tokens["<|python_tag|>"] == 128010


@pytest.mark.external
def test_a_hub_tokenizer_matches_transformers_and_records_its_commit():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = load_tokenizer(name), AutoTokenizer.from_pretrained(name)
    assert ours.encode(SAMPLES[0]) == theirs(SAMPLES[0]).input_ids
    assert (ours.eos_id, ours.chat_template) == (theirs.eos_token_id, theirs.chat_template)
    assert load_tokenizer(name, ours.revision).fingerprint == ours.fingerprint

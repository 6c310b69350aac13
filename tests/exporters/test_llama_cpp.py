import base64
import json

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from support.models import (
    SHAPES,
    llama_cpp,
    llama_cpp_reply,
    need_llama_cpp,
    small_bpe,
    verified_gguf,
    write_tiny_model,
)
from treadle.formats.export import export
from treadle.formats.gguf import writer as gguf_file
from treadle.formats.verification import SAMPLE_TEXT
from treadle.inference.loading import load
from treadle.text.bpe import learn_bpe
from treadle.text.byte_level import LLAMA3_PATTERN
from treadle.text.chat import prompt_ids
from treadle.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.external

HARD_TEXT = SAMPLE_TEXT + (
    "  WE'VE   paid 1234567.89\r\n\r\n\tfor camelCaseWords/\n/paths <|endoftext|> <s> \\n ǅ "
    "Ωμέγα שלום ไทย ２０２４ 👩‍👩‍👧 \u00a0\u3000 end  "
)


@pytest.fixture(autouse=True)
def _llama_cpp():
    need_llama_cpp()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_shape_has_our_predictions(tmp_path, shape):
    source = write_tiny_model(tmp_path / "m", small_bpe(), shape=shape)
    figures = verified_gguf(source, tmp_path / "m.gguf")
    assert figures["perplexity_llama_cpp"] == pytest.approx(figures["perplexity"], rel=1e-3)
    assert figures["kl_divergence"] < 1e-4


@pytest.mark.parametrize(
    ("levels", "kind"),
    [(None, kind) for kind in ("f32", "bf16", "q8_0", "q5_0", "q4_0")]
    + [(3, "tq1_0"), (3, "tq2_0"), (9, "q4_0"), (17, "q5_0"), (255, "q8_0")],
)
def test_every_type_runs(tmp_path, levels, kind):
    shape = {"width": 256, "head_dim": 64, "ffn": 256, "layers": 1, "tie_embeddings": False}
    source = write_tiny_model(tmp_path / "m", levels=levels, shape=shape)
    assert verified_gguf(source, tmp_path / "m.gguf", type=kind)["kl_divergence"] < 1e-3


def test_verification_notices_the_wrong_rope_layout(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_file, "reorder", lambda _shape, _name, tensor, **_: tensor)
    source = write_tiny_model(tmp_path / "m", shape={"tie_embeddings": False})
    outcome = cli("export", source, "--format", "gguf", "--out", tmp_path / "m.gguf", "--verify")
    assert (outcome.code, outcome.out.splitlines()[-1]) == (1, "Verification FAILED.")


def with_rules(*steps, use_regex=False, ignore_merges=False, normalizer=None):
    def make(_folder):
        tokenizer = learn_bpe([HARD_TEXT], 900)
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
        tokenizer.backend.model.ignore_merges = ignore_merges
        tokenizer.backend.normalizer = normalizer
        return tokenizer

    return make


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def sentencepiece_bpe(folder):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLE_TEXT.splitlines()),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return load_tokenizer(folder / "tokenizer.model")


def sentencepiece_as_mistral_publishes_it(folder):
    tokenizer = sentencepiece_bpe(folder)
    tokenizer.backend.normalizer = None
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.save(folder / "saved")
    return load_tokenizer(folder / "saved")


def tiktoken_ranks(folder):
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"he", b" the", b"the", b"\xd0\xb0"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tokenizer.model").write_text("".join(lines))
    return load_tokenizer(folder / "tokenizer.model")


TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZERS = {
    "bytes": lambda _folder: load_tokenizer("bytes"),
    "trained": with_rules(split(LLAMA3_PATTERN), ignore_merges=True),
    "cl100k": with_rules(split(LLAMA3_PATTERN)),
    "gpt2": with_rules(use_regex=True),
    "smollm2": lambda _folder: load_tokenizer("HuggingFaceTB/SmolLM2-135M"),
    "qwen": with_rules(split(LLAMA3_PATTERN.replace("{1,3}", "")), normalizer=normalizers.NFC()),
    "tekken": with_rules(split(TEKKEN), ignore_merges=True),
    "o200k": with_rules(split(O200K), ignore_merges=True),
    "olmo": with_rules(pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "removed", invert=True)),
    "sentencepiece": sentencepiece_bpe,
    "metaspace": sentencepiece_as_mistral_publishes_it,
    "tiktoken": tiktoken_ranks,
}


@pytest.mark.parametrize("make", TOKENIZERS.values(), ids=TOKENIZERS)
def test_llama_cpp_tokenizes_as_we_do(tmp_path, make):
    tokenizer = make(tmp_path)
    shape = {"vocab_size": tokenizer.vocab_size + 7, "layers": 1}
    source = write_tiny_model(tmp_path / "m", tokenizer, shape=shape)
    out = export(source, tmp_path / "m.gguf", format="gguf").path
    (tmp_path / "text").write_bytes(HARD_TEXT.encode())
    options = ("--ids", "--no-escape", "--no-parse-special")
    ids = json.loads(llama_cpp("llama-tokenize", "-m", out, "-f", tmp_path / "text", *options))
    assert ids == [tokenizer.bos_id] * tokenizer.adds_bos + tokenizer.encode(HARD_TEXT)


def test_a_chat_model_keeps_its_template_and_stops(tmp_path):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    out = export(name, tmp_path / "chat.gguf", format="gguf").path
    loaded = load(name, "cpu", "fp32")
    prompt = prompt_ids(loaded.tokenizer, [{"role": "user", "content": question}])
    (reply,) = loaded.generate([prompt], max_tokens=40)
    assert len(reply) < 40
    assert llama_cpp_reply(out, question) == loaded.tokenizer.decode(reply)

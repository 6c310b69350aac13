"""Small tokenizers, in the files and with the settings that models are published with."""

import io
import json
from functools import cache

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from support.corpora import prose
from treadle.text.byte_level import QWEN_PATTERN
from treadle.text.tokenizer import load_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZE = 300


@cache
def _pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(400).splitlines()),
        model_writer=model,
        vocab_size=SIZE,
        model_type="bpe",
        byte_fallback=True,
        user_defined_symbols=["<spare>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def pieces(folder):
    (folder / "tokenizer.model").write_bytes(_pieces())


def pieces_as_json(folder):
    """As Llama 2's tokenizer.json, whose normalizer puts in the space."""
    pieces(folder)
    backend = load_tokenizer(folder / "tokenizer.model").backend
    backend.pre_tokenizer, backend.model.ignore_merges = None, False
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer.model").unlink()


def _byte_level(*, qwen):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not qwen)
    if qwen:
        words = pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
        backend.normalizer = normalizers.NFC()
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([prose(400)], trainer)
    return backend


def gpt2(folder):
    _byte_level(qwen=False).save(str(folder / "tokenizer.json"))


def qwen(folder):
    _byte_level(qwen=True).save(str(folder / "tokenizer.json"))


def qwen_merges(folder):
    _byte_level(qwen=True).model.save(str(folder))


def declared(first_id, *texts, **flags):
    """Settings that declare tokens, from `first_id` on."""
    entries = ({"content": text, "special": True, "normalized": False} | flags for text in texts)
    return {"added_tokens_decoder": dict(enumerate(entries, first_id))}


def write_tokenizer(folder, write, settings, **other_files):
    """`other_files` holds JSON files by their stems."""
    folder.mkdir(exist_ok=True)
    write(folder)
    for stem, content in {"tokenizer_config": settings, **other_files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder

"""Small corpora, and ways to see what a source holds."""

import json
import random
import subprocess
import sys

import numpy as np

from support.paths import ROOT
from treadle.data.corpus import open_corpus
from treadle.data.preparing.prepare import choose_bos, plan_parts, prepare_parts
from treadle.data.preparing.shard_writer import Encoder
from treadle.data.rows import IGNORED
from treadle.data.tokens.token_source import Text, TokenSource
from treadle.recipe.schema import Recipe
from treadle.tables.formats import ReadOptions
from treadle.text.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")
EOS = "<|endoftext|>"
_WORDS = ["loom", "warp", "weft", "it's", "café", "織機", "1234", "(shed)", "reed,", "heddle."]


def write_domains(folder):
    """Real text from Debian's packages, as the walk-throughs have it."""
    subprocess.run([sys.executable, ROOT / "examples/domains.py", folder], check=True)
    return folder


def write_jsonl(path, texts):
    """Each is a text, or a whole record."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = (text if isinstance(text, dict) else {"text": text} for text in texts)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def numbered(count, prefix="document"):
    return [f"{prefix} {number:05} says {'x' * (number % 23)}." for number in range(count)]


def prose(lines, seed=0):
    """Numbered lines, with the blank lines and indents on which pre-tokenizers differ."""
    rng = random.Random(seed)
    ends = ["\n", "\n", "\n\n", " \n", "\n    "]
    return "".join(
        f"Line{seed}-{number:06} {' '.join(rng.choices(_WORDS, k=8))}{rng.choice(ends)}"
        for number in range(lines)
    )


def corpus_of(sources, tokenizer=BYTES, vocab_size=None, **data):
    model = {"width": 32, "layers": 1, "heads": 2, "vocab_size": vocab_size}
    sources = sources if isinstance(sources, dict) else {"a": sources}
    values = {"model": model, "data": {"seq_len": 32, "sources": sources, **data}}
    return open_corpus(Recipe.from_dict(values), tokenizer)


def ids_of(source):
    """Every token of a text source, in the order of its rows."""
    rows = [source.row(index) for index in range(len(source))]
    ids = np.concatenate([rows[0].tokens[:1], *(row.targets for row in rows)])
    return ids[ids != IGNORED].tolist()


def text_of(source):
    return BYTES.decode(ids_of(source))


def documents_of(source):
    return text_of(source).removesuffix(EOS).split(EOS)


def prepared_ids(folder, dtype="<u2"):
    return [
        id_ for path in sorted(folder.glob("*.bin")) for id_ in np.fromfile(path, dtype).tolist()
    ]


class Counting:
    """A token file whose ids count up from `first`."""

    def __init__(self, first):
        self.first = first

    def read(self, start, end):
        return np.arange(start, end) + self.first


def counting(tokens, seq_len, first=0):
    text = Text([Counting(first)], np.array([[0, 0, tokens]]), "", None)
    return TokenSource(text, seq_len, masking=False, window=4)


def prepare(inputs, tokenizer, out, *, bos=None, eos_id=None, shard=(0, 1)):
    """As the command does, but with a tokenizer that is at hand."""
    parts = plan_parts(inputs, out, ReadOptions(), None)
    encoder = Encoder.of(tokenizer, bos=choose_bos(bos, tokenizer, out), eos=True, eos_id=eos_id)
    return prepare_parts(parts, encoder, out, shard)

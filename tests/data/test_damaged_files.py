"""Seeded mutations of every kind of input file. Each is read or refused, and none crashes."""

import base64
import gzip
import io
import json
import random
import zipfile

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from support.corpora import BYTES, corpus_of, numbered, prepare, write_jsonl
from support.questions import LLAMA_STYLE, PAIRS, chat, chat_tokenizer, write_csv
from treadle.data.examples.inspection import inspect_examples
from treadle.errors import InputError
from treadle.evals.tasks import open_task
from treadle.files import to_json
from treadle.importers.detect import read_recipe
from treadle.recipe.data import SourceSpec
from treadle.recipe.housekeeping import Task
from treadle.recipe.starters import starter_recipes
from treadle.text.chat import chat_format
from treadle.text.tokenizer import load_tokenizer

SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\xff\x80\r\n\t \"',;:[]{}\\#&*!|~-.9"),
    *[b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"null", b"[]", b"{}", b"[[1]]", b"-1", b"1e999"],
    *[b"9" * 5000, b"0x" + b"f" * 5000, b"NaN", b"true", b"!!set", b"!!binary", b"<<: ", b"? "],
]
ODD_VALUES = [None, True, -1, 0, 0.5, 1 << 70, "", "x", "\ud800", [], [[]], [None], {}, {"a": {}}]
OBJECTS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CHOICES = [{"question": "Which?", "choices": {"text": ["a", "b"], "label": [1, 2]}, "label": 1}]


def damage(content, rng):
    if rng.random() < 0.5 and content.startswith((b"{", b"[")):
        try:
            return json.dumps(with_odd_value(json.loads(content), rng)).encode()
        except ValueError:
            pass
    if content.startswith(b"PK") and rng.random() < 0.8:
        return with_damaged_part(content, rng)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        splinter = rng.choice([*SPLINTERS, b"", content[start // 2 : start]])
        end = start + rng.choice([0, 1, 5, len(splinter), len(splinter), len(content)])
        content = content[:start] + splinter + content[end:]
    return content


def with_odd_value(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = with_odd_value(value[key], rng)
    return value


def with_damaged_part(content, rng):
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(out := io.BytesIO(), "w") as new,
    ):
        victim = rng.choice([name for name in old.namelist() if "theme" not in name])
        for name in old.namelist():
            new.writestr(name, damage(old.read(name), rng) if name == victim else old.read(name))
    return out.getvalue()


def questions(folder):
    write_csv(folder / "a.csv", PAIRS, delimiter=";")
    write_csv(folder / "a.tsv", PAIRS, delimiter="\t", encoding="utf-16")
    write_csv(folder / "chats.csv", [(1, chat("Q", "A"))], ("id", "messages"), "cp1252")
    (folder / "a.json").write_text(json.dumps(OBJECTS, indent=1))
    (folder / "chats.json").write_text(json.dumps({"data": [{"messages": chat("Q", "A")}]}))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps(OBJECTS[0]).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), folder / "a.parquet")
    workbook = openpyxl.Workbook()
    for row in [("question", "answer"), *PAIRS, ("How many?", 1.5)]:
        workbook.active.append(row)
    workbook.save(folder / "a.xlsx")

    def read(path):
        to_json(inspect_examples(SourceSpec(path=str(path)), BYTES, 64, 9).as_dict()).encode()

    return read


def benchmarks(folder):
    (folder / "choices.json").write_text(json.dumps(CHOICES))
    (folder / "aliases.json").write_text(json.dumps([{"question": "Q", "answer": ["A", "B"]}]))
    write_csv(folder / "a.csv", [("Which?", "x", "y", "B")], ("question", "A", "B", "answer"))

    def read(path):
        task = open_task(Task(name="quiz", path=str(path)))
        for number in task.numbers:
            BYTES.encode(task.prompt(number) + task.examples[number].answer)

    return read


def text(folder):
    write_jsonl(folder / "a.jsonl", numbered(3))
    (folder / "a.json").write_text(json.dumps([{"text": "One."}, {"text": "Two."}]))
    (folder / "a.txt").write_text("Un café,\r\ns’il vous plaît.\r\n", "cp1252")
    (folder / "a.txt.gz").write_bytes(gzip.compress("Где столица?".encode()))
    return lambda path: corpus_of(path, cache_dir=folder / ".cache")


def every_row(path):
    corpus = corpus_of(path, document_masking=True, validation_fraction=0.2)
    for source in (*corpus.sources.values(), *corpus.validation.values()):
        for index in range(len(source)):
            source.row(index)


def prepared_tokens(folder):
    prepare([write_jsonl(folder / ".raw" / "a.jsonl", numbered(9))], BYTES, folder)
    return lambda _: every_row(folder)


def foreign_tokens(folder):
    prepared_tokens(folder)
    for path in (folder / "manifest.json", *folder.glob("*.keys")):
        path.unlink()
    np.save(folder / "a.npy", np.arange(40, dtype="<u2"))
    return every_row


def tokenizers(folder):
    chat_tokenizer(None).save(folder)
    (folder / "chat_template.jinja").write_text(LLAMA_STYLE)
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, 260]}')
    (folder / "special_tokens_map.json").write_text('{"unk_token": {"content": "a"}}')
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "ranks.model").write_text("".join(ranks))

    def read(path):
        tokenizer = load_tokenizer(path if path.suffix == ".model" else folder)
        chat_format(tokenizer).encode(chat("Q", "A"))
        return tokenizer.fingerprint, tokenizer.token_bytes(), tokenizer.adds_bos

    return read


def recipes(folder):
    for name, recipe in starter_recipes().items():
        lines = (line.partition("#")[0].rstrip() for line in recipe.splitlines())
        (folder / f"{name}.yaml").write_text("\n".join(filter(None, lines)))
    (folder / "a.json").write_text(json.dumps(read_recipe(folder / "gossip.yaml").to_dict()))
    return lambda path: read_recipe(path).to_yaml()


@pytest.mark.parametrize(
    ("kind", "name", "old", "new"),
    [
        (prepared_tokens, "manifest.json", b'"sha256": "', b'"sha256": [], "x": "'),
        (prepared_tokens, "shard-00000-00000.keys", b"\0" * 7, b"\xff" * 7),
        (foreign_tokens, "shard-00000-00000.idx", b"\3" + b"\0" * 7 + b"\4", b"\xf0" * 8 + b"\4"),
        (foreign_tokens, "a.npy", b"{'descr'", b"{('descr"),
        (tokenizers, "tokenizer_config.json", b"<|endoftext|>", b"\\ud800"),
    ],
    ids=range(5),
)
def test_damage_that_the_mutations_found_is_refused_by_name(kind, name, old, new, tmp_path):
    read, path = kind(tmp_path), tmp_path / name
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=name):
        read(path)


def test_half_a_character_in_a_choice_is_replaced(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(CHOICES).replace('"b"', '"b\\ud800"'))
    task = open_task(Task(name="quiz", path=str(tmp_path / "a.json")))
    assert task.examples[0].options == ("a", "b\ufffd")


KINDS = [questions, benchmarks, text, prepared_tokens, foreign_tokens, tokenizers, recipes]


@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.acceptance)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_read_or_refused(kind, count, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.files.sync", lambda path: None)  # Only for speed.
    read, rng, outcomes = kind(tmp_path), random.Random(0), set()
    files = {path: path.read_bytes() for path in sorted(tmp_path.glob("[!.]*.*"))}
    for path in files:
        read(path)
    for _ in range(count):
        path = rng.choice(list(files))
        path.write_bytes(damage(files[path], rng))
        try:
            read(path)
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
        path.write_bytes(files[path])
    assert outcomes == {"read", "refused"}

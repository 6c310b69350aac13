"""Make the data of the small examples from the running Python's own source.

python examples/prepare.py
treadle train examples/base.yaml --out examples/data/base
"""

import ast
import csv
import json
import random
import sys
import sysconfig
from pathlib import Path

import numpy as np

from treadle.data.train_tokenizer import train_tokenizer
from treadle.text.tokenizer import load_tokenizer

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest", "xml")
VOCAB_SIZE = 1000
LIBRARY = Path(sysconfig.get_path("stdlib"))


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def read_package(package):
    """Each top-level class and function: its module, its name and its source."""
    for path in sorted((LIBRARY / package).rglob("*.py")):
        if "test" in path.relative_to(LIBRARY).parts:
            continue
        source = path.read_text(encoding="utf-8")
        lines = source.splitlines(keepends=True)
        module = ".".join(path.relative_to(LIBRARY).with_suffix("").parts)
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                text = "".join(lines[node.lineno - 1 : node.end_lineno])
                yield module.removesuffix(".__init__"), node.name, text


def write_facts(folder, homes, rng):
    """Which module defines what: as text to study, as questions, and as three benchmarks."""
    wordings = ("{0} is defined in {1}.", "The module {1} defines {0}.", "Import {0} from {1}.")
    facts = [{"text": wording.format(*fact)} for fact in homes.items() for wording in wordings]
    rng.shuffle(facts)
    write_jsonl(folder / "facts.jsonl", facts)
    questions = [(f"Which module defines {name}?", module) for name, module in homes.items()]
    rng.shuffle(questions)
    for name, rows in (("questions", questions[40:]), ("questions-test", questions[:40])):
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("question", "answer"), *rows])
    for name, column in (("nq", "question"), ("simpleqa_wiki", "problem")):
        rows = ({column: question, "answer": answer} for question, answer in questions[:40])
        write_jsonl(folder / "evals" / f"{name}.jsonl", rows)
    choices = []
    for name, module in rng.sample(sorted(homes.items()), 40):
        endings = sorted([module, *rng.sample(sorted(set(homes.values()) - {module}), 3)])
        context = {"activity_label": "Python", "ctx_a": f"{name} is defined in", "ctx_b": ""}
        choices.append(context | {"endings": endings, "label": endings.index(module)})
    write_jsonl(folder / "evals" / "hellaswag.jsonl", choices)


def write_tokens(path, texts, tokenizer):
    """As OLMo stores them: no header, and here an EOS one past the tokenizer's last id."""
    ids = [token for ids in tokenizer.encode_batch(texts) for token in (*ids, tokenizer.vocab_size)]
    path.parent.mkdir(exist_ok=True)
    np.array(ids, np.uint16).tofile(path)


def prepare(folder):
    rng = random.Random(0)
    texts, homes, target = {}, {}, []
    for package in PACKAGES:
        definitions = list(read_package(package))
        homes |= {name: module for module, name, _ in definitions if not name.startswith("_")}
        texts[package] = [text for _, _, text in definitions]
        rng.shuffle(texts[package])
        if package in ("email", "http"):  # What the mixture search aims at, outside its pool.
            target += [texts[package].pop() for _ in range(8)]
        write_jsonl(folder / "text" / f"{package}.jsonl", ({"text": t} for t in texts[package]))
    write_jsonl(folder / "target.jsonl", ({"text": text} for text in target))
    write_facts(folder, homes, rng)
    train_tokenizer([str(folder / "text")], VOCAB_SIZE, folder / "tokenizer")
    tokenizer = load_tokenizer(str(folder / "tokenizer"))
    for package in PACKAGES:
        write_tokens(folder / "tokens" / f"{package}.npy", texts[package], tokenizer)


if __name__ == "__main__":
    prepare(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "data")

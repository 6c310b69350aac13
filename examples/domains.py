"""Six real domains from Debian's packages, and the examples of docs/mixtures.md made from them.

`python examples/domains.py FOLDER` writes the examples.
"""

import gzip
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

PACKAGES = {
    "prose": ("r-cran-janeaustenr", "Rdata.rdb"),
    "docs": ("python3.11-doc", "*.rst.txt"),
    "python": ("libpython3.11-testsuite", "test_*.py"),
    "dictionary": ("dict-wn", "wn.dict.dz"),
    "japanese": ("manpages-ja", "man?/*.gz"),
    "german": ("fortunes-de", "fortunes/de/[a-z]*"),
}
DOCUMENT_BYTES = 1500
SEARCH = """\
recipe:
  model: {width: 64, layers: 2, heads: 2, ffn: 192}
  tokenizer: bytes
  data:
    seq_len: 128
    validation_fraction: 0
    sources:
      prose: pool/prose.jsonl
      docs: pool/docs.jsonl
      python: pool/python.jsonl
      dictionary: pool/dictionary.jsonl
      japanese: pool/japanese.jsonl
      german: pool/german.jsonl
  train: {steps: 150, batch_size: 16, compile: false}
targets:
  blend: target.jsonl
budget: 40M
rounds: [32, 16, 8]
"""


def cut(text):
    """Whole lines, gathered into documents of about DOCUMENT_BYTES."""
    lines, size = [], 0
    for line in text.splitlines(keepends=True):
        lines.append(line)
        size += len(line.encode())
        if size >= DOCUMENT_BYTES:
            yield "".join(lines)
            lines, size = [], 0


def package_texts(package, pattern):
    if not shutil.which("apt-get"):
        sys.exit("This needs apt-get, to download Debian's packages.")
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            ["apt-get", "download", package], cwd=scratch, check=True, capture_output=True
        )
        subprocess.run(["dpkg-deb", "-x", next(Path(scratch).glob("*.deb")), scratch], check=True)
        for path in sorted(Path(scratch).rglob(pattern)):
            if path.is_file() and not path.is_symlink() and path.suffix != ".dat":
                raw = path.read_bytes()
                raw = gzip.decompress(raw) if path.suffix in (".gz", ".dz") else raw
                yield (r_strings(raw) if path.suffix == ".rdb" else raw).decode(errors="replace")


def r_strings(database):
    """The lines in an R package's data: zlib streams of strings, each after its length."""
    lines = []
    while database:
        stream = zlib.decompressobj()
        content, database = stream.decompress(database[4:]), stream.unused_data
        for start in re.finditer(rb"\0\x04\0\x09(\0\0..)", content, re.DOTALL):
            lines.append(content[start.end() : start.end() + int.from_bytes(start[1])])
    return b"\n".join(lines)


def domains():
    """Each domain's distinct documents, shuffled."""
    texts = {name: package_texts(*where) for name, where in PACKAGES.items()}
    documents = {}
    for name, files in texts.items():
        documents[name] = list(dict.fromkeys(piece for text in files for piece in cut(text)))
        random.Random(0).shuffle(documents[name])
    return documents


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8")


def write_examples(folder):
    """A pile of 300 documents from each domain; and a pool, a target from outside it, a search."""
    documents = domains()
    pile = [{"text": text, "domain": name} for name, own in documents.items() for text in own[:300]]
    target = documents["prose"][:60] + documents["python"][:60]
    for name, records in (("pile", pile), ("target", target)):
        random.Random(0).shuffle(records)
        write_jsonl(folder / f"{name}.jsonl", records)
    for name, own in documents.items():
        write_jsonl(folder / "pool" / f"{name}.jsonl", own[60:])
    (folder / "search.yaml").write_text(SEARCH)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_examples(Path(sys.argv[1]))

"""The demo's text and recipe: the source and the reference manual of the running Python."""

import gzip
import sysconfig
import tokenize
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.data.train_tokenizer import train_tokenizer
from treadle.errors import InputError
from treadle.files import to_json, write_text
from treadle.recipe.overrides import Overrides
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder

_SKIPPED_FOLDERS = {
    "site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"
}  # fmt: skip
_HELD_OUT_ONE_IN = 40
_VOCAB_SIZE = 4096
_LEAST_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Demo:
    recipe: Recipe
    gzip_bits_per_byte: float
    """What `gzip -9` needs for the held-out text, all in one stream."""


def prepare_demo(out: Path, overrides: Overrides = ()) -> Demo:
    """Write the text and train its tokenizer, in `out/demo-data`."""
    RunFolder(out).require_usable()
    documents = {"code": dict(_library_source()), "reference": _reference_manual()}
    if sum(map(len, documents["code"].values())) < _LEAST_CHARACTERS:
        raise InputError(
            "This Python comes without the source of its standard library, on which the demo "
            "trains. `treadle init` prints a recipe for text of your own."
        )
    texts = {
        source: [text for name, text in named.items() if not _is_held_out(name)]
        for source, named in documents.items()
    }
    held_out = [
        t for named in documents.values() for name, t in named.items() if _is_held_out(name)
    ]
    folder = out / "demo-data"
    folder.mkdir(parents=True, exist_ok=True)
    sources = {name: _write(folder / f"{name}.jsonl", each) for name, each in texts.items() if each}
    validation = _write(folder / "held-out.jsonl", held_out)
    values = {
        "model": {"width": 128, "layers": 3, "heads": 4},
        "tokenizer": str(folder / "tokenizer"),
        "data": {"seq_len": 128, "sources": sources, "validation": validation},
        "train": {"steps": 600, "batch_size": 16},
        "schedule": {"warmup_steps": 40, "decay_fraction": 0.4},
        "eval": {"max_rows": 64},
        "logging": {"every": 20},
    }
    recipe = Recipe.from_dict(values, overrides)
    train_tokenizer(list(sources.values()), _VOCAB_SIZE, folder / "tokenizer")
    plain = "".join(held_out).encode()
    return Demo(recipe, 8 * len(gzip.compress(plain, compresslevel=9)) / len(plain))


def _library_source() -> Iterator[tuple[str, str]]:
    root = Path(sysconfig.get_path("stdlib"))
    for entry in sorted(root.iterdir()):
        inside = [] if entry.name in _SKIPPED_FOLDERS else [entry, *sorted(entry.rglob("*.py"))]
        for path in inside:
            relative = path.relative_to(root)
            if path.suffix == ".py" and not _SKIPPED_FOLDERS.intersection(relative.parts):
                with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(path) as file:
                    if text := file.read():
                        yield relative.as_posix(), text


def _reference_manual() -> dict[str, str]:
    """The pages behind `help()`, which some distributions leave out."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        return {}
    # Some pages are sections of others, and so would be on both sides of the split.
    return {n: t for n, t in topics.items() if not _is_section_of_another(t, list(topics.values()))}


def _is_section_of_another(page: str, pages: list[str]) -> bool:
    middle = page[len(page) // 2 :][:200]
    return any(len(other) > len(page) and middle in other for other in pages)


def _is_held_out(name: str) -> bool:
    return zlib.crc32(name.encode()) % _HELD_OUT_ONE_IN == 0


def _write(path: Path, texts: list[str]) -> str:
    if not path.exists():  # Written anew, it would look like other data to a resumed run.
        write_text(path, "".join(to_json({"text": text}) + "\n" for text in texts))
    return str(path)

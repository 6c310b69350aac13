"""Handing a model to transformers, PEFT or llama.cpp."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from treadle.architecture.families import gguf_of, without_family
from treadle.console import note, warn
from treadle.devices.torch_settings import default_settings
from treadle.errors import InputError
from treadle.extras import require
from treadle.files import atomic_file, atomic_folder, json_sha256
from treadle.formats import ownership
from treadle.formats.find import StoredModel, find_model
from treadle.formats.hugging_face.verify import verify_folder
from treadle.formats.hugging_face.writer import DTYPES, FloatType, write_model
from treadle.formats.peft.writer import Adapter
from treadle.formats.verification import SAMPLE_TEXT, Verification
from treadle.locks import name_lock
from treadle.text.chat import reply_stop_ids
from treadle.text.tokenizer import Tokenizer
from treadle.version import __version__

_FLOAT_TYPES: dict[str, FloatType] = {"f32": "fp32", "bf16": "bf16", "f16": "fp16"}
_FEWEST_TOKENS_TO_VERIFY = 64


@dataclass(frozen=True)
class Export:
    path: Path
    format: str
    type: str
    bits_per_weight: float
    """Of the blocks' matrices."""
    written: bool
    """False if `path` held this very export already."""
    verification: Verification | None = None

    @property
    def bytes(self) -> int:
        files = self.path.iterdir() if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files)


def export(
    model: str | Path,
    out: str | Path,
    *,
    format: Literal["hf", "gguf", "peft"] = "hf",
    type: str = "auto",
    verify: bool = False,
    verify_text: str = SAMPLE_TEXT,
    revision: str | None = None,
) -> Export:
    """Write `model` to `out`, which must be new, empty or an unchanged earlier export.

    With `verify`, the result's `verification` says how the export fared on `verify_text`.
    """
    if format not in ("hf", "gguf", "peft"):
        raise InputError(f"The format must be hf, gguf or peft, not {format}.")
    if format == "gguf":
        require("gguf", extra="gguf", purpose="Writing GGUF")
    elif verify and format == "peft":
        require("peft", extra="peft", purpose="Verifying an adapter")
    elif verify:
        require("transformers", extra="transformers", purpose="Verifying a Hugging Face export")
    stored = find_model(model, revision)
    if reason := without_family(stored.shape):
        raise InputError(f"{reason} Only treadle runs it.")
    tokenizer = stored.load_tokenizer()
    if verify and len(tokenizer.encode(verify_text.strip())) < _FEWEST_TOKENS_TO_VERIFY:
        raise InputError(f"The text to verify on needs at least {_FEWEST_TOKENS_TO_VERIFY} tokens.")
    stored = replace(stored, stop_ids=_stop_ids(stored, tokenizer))
    out = Path(out).expanduser().resolve()
    if out == Path(model).expanduser().resolve():
        raise InputError(f"{out} is the model itself. Choose another --out.")
    if not (parent := next(folder for folder in out.parents if folder.exists())).is_dir():
        raise InputError(f"Cannot write {out}, because {parent} is a file. Choose another --out.")
    write = {"hf": _export_folder, "gguf": _export_gguf, "peft": _export_adapter}[format]
    type = type.lower().replace("fp", "f")
    with name_lock(out), default_settings():
        return write(stored, tokenizer, out, type, verify_text if verify else None)


def _export_folder(
    model: StoredModel, tokenizer: Tokenizer, out: Path, type_name: str, verify_on: str | None
) -> Export:
    allowed = ["f32"] if model.levels else list(_FLOAT_TYPES)
    if type_name not in ("auto", *allowed):
        reason = f"to hold {model.levels} levels exactly" if model.levels else "for --format hf"
        raise InputError(f"--type must be {' or '.join(allowed)} {reason}, not {type_name}.")
    earlier = ownership.source_of_folder(out)
    weights = model.weights()
    if type_name == "auto":
        type_name = published if (published := model.float_type()) in allowed else "f32"
    dtype = _FLOAT_TYPES[type_name]
    source = _source_hash(model, tokenizer, type_name)
    if earlier != source:
        _announce(out, earlier)
        with atomic_folder(out) as scratch:
            write_model(
                scratch,
                model.shape,
                weights,
                tokenizer,
                context=model.context,
                levels=model.levels,
                stop_ids=model.stop_ids,
                dtype=dtype,
                sampling=model.sampling,
                settings=model.settings,
            )
            ownership.stamp_folder(scratch, source)
            ownership.source_of_folder(out)  # The user may have worked there meanwhile.
    outcome = verify_folder(out, model, tokenizer, DTYPES[dtype], verify_on) if verify_on else None
    return Export(out, "hf", type_name, 8 * DTYPES[dtype].itemsize, earlier != source, outcome)


def _export_adapter(
    model: StoredModel, tokenizer: Tokenizer, out: Path, type_name: str, verify_on: str | None
) -> Export:
    if type_name not in ("auto", "f32"):
        raise InputError(f"--type must be f32 for --format peft, not {type_name}.")
    adapter, earlier = Adapter.of(model), ownership.source_of_folder(out)
    if verify_on and adapter.base_name is None:
        raise InputError(
            f"--verify needs a base that PEFT can load, and {adapter.base.name} is none."
        )
    adapter.checkpoint.verify()
    source = json_sha256([_source_hash(model, tokenizer, "peft"), adapter.base_name])
    if earlier != source:
        _announce(out, earlier)
        with atomic_folder(out) as scratch:
            adapter.write(scratch, tokenizer)
            ownership.stamp_folder(scratch, source)
            ownership.source_of_folder(out)
    ids = tokenizer.encode_with_specials(verify_on or "")
    outcome = adapter.verify(out, model, ids) if verify_on else None
    return Export(out, "peft", "f32", 32, earlier != source, outcome)


def _export_gguf(
    model: StoredModel, tokenizer: Tokenizer, out: Path, type_name: str, verify_on: str | None
) -> Export:
    from treadle.formats.gguf.layout import choose_layout
    from treadle.formats.gguf.verify import verify_gguf
    from treadle.formats.gguf.writer import write_gguf

    reach = gguf_of(model.shape).context(model.shape, model.context)
    if reach < model.context:
        warn(
            f"llama.cpp has no sliding window for this family, so the file's context is the "
            f"window's {reach:,} tokens. Beyond that it would compute another model."
        )
        model = replace(model, context=reach)
    layout = choose_layout(model.shape, model.levels, type_name)
    type_name = layout.main.name.lower()
    earlier = ownership.source_of_gguf(out)
    source = _source_hash(model, tokenizer, type_name)
    if earlier != source:
        _announce(out, earlier)
        with atomic_file(out) as scratch:
            write_gguf(scratch, model, tokenizer, layout)
            ownership.stamp_gguf(scratch, source)
            ownership.source_of_gguf(out)
    outcome = verify_gguf(out, model, tokenizer, verify_on) if verify_on else None
    return Export(out, "gguf", type_name, layout.bits_per_weight, earlier != source, outcome)


def _stop_ids(model: StoredModel, tokenizer: Tokenizer) -> tuple[int, ...]:
    """A chat model must stop where its template ends a turn, even if its files do not say so."""
    turn_ends: tuple[int, ...] = ()
    if tokenizer.chat_template:
        with suppress(InputError):  # A template that we cannot run is still passed on.
            turn_ends = reply_stop_ids(tokenizer)
    return tuple(dict.fromkeys([*model.stop_ids, *turn_ends, *tokenizer.stop_ids]))


def _source_hash(model: StoredModel, tokenizer: Tokenizer, type_name: str) -> str:
    """Changes whenever the export would. Weights count by their files' sizes and times."""
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in model.fetch()]
    settings = [model.shape.model_dump(), model.context, model.levels]
    templates = [tokenizer.chat_template, tokenizer.named_templates]
    text = [tokenizer.cache_key, tokenizer.named_tokens, tokenizer.settings, templates]
    generation = [model.stop_ids, model.sampling, model.settings, tokenizer.adds_bos]
    return json_sha256([__version__, type_name, files, settings, text, generation])


def _announce(out: Path, earlier: str | None) -> None:
    note(f"{'Replacing the earlier export' if earlier else 'Writing'} {out}")

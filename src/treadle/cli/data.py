"""`treadle tokenizer`, `treadle prepare` and `treadle inspect`."""

import os
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from treadle.cli.example_options import Ignored, template_variables
from treadle.cli.inspection import describe_text, print_examples
from treadle.cli.output import JsonFlag
from treadle.cli.output import show as show_result
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags, submit_and_show
from treadle.data.examples.inspection import inspect_examples
from treadle.data.examples.reading import holds_pairs
from treadle.data.examples.source import longest_row
from treadle.data.inspection import inspect_text, inspect_tokens
from treadle.data.preparing.prepare import choose_bos, finished, plan_parts, prepare_parts
from treadle.data.preparing.shard_writer import Encoder
from treadle.data.preparing.text_sources import kind_of
from treadle.data.tokens.manifest import Manifest
from treadle.data.train_tokenizer import DEFAULT_CHARACTERS, train_tokenizer
from treadle.errors import InputError
from treadle.formats.find import find_model
from treadle.launch.slurm.prepare import prepare_job
from treadle.recipe.data import DEFAULT_SEQ_LEN, LossOn, SourceSpec
from treadle.recipe.validation import validate
from treadle.sections.fields import parse_count
from treadle.tables.formats import ReadOptions
from treadle.tables.remarks import collected
from treadle.text.other_template import warn_about_missing_tokens, with_template_of
from treadle.text.tokenizer import load_tokenizer

InputPaths = Annotated[list[str], Parameter(name="INPUT", negative="")]


def tokenizer(
    inputs: InputPaths,
    /,
    *,
    vocab_size: str,
    out: Path,
    field: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    max_characters: str = str(DEFAULT_CHARACTERS),
    json: JsonFlag = False,
) -> None:
    """Train a byte-level BPE tokenizer.

    Parameters
    ----------
    inputs
        Text, JSONL or Parquet files, folders or globs.
    vocab_size
        The number of tokens, special ones included: 32000 or 32K.
    out
        The folder to write.
    field
        The key or column that holds the text. Default: text, else content.
    encoding
        That of the text files, such as cp1254. Default: UTF-8, else the one that is detected.
    sheet
        The sheet of an xlsx file. Default: each visible one that has the columns.
    max_characters
        Learn from at most this much text, taken from each file by its size.
    """
    size, budget = _count("--vocab-size", vocab_size), _count("--max-characters", max_characters)
    options = _read_options(inputs, field, encoding, sheet)
    with collected(shown=True):
        trained = train_tokenizer(inputs, size, out, options=options, max_characters=budget)
    result = {"path": out, "vocab_size": trained.vocab_size, "eos_id": trained.eos_id}
    show_result(result, f"A tokenizer of {trained.vocab_size:,} tokens is in {out}.", as_json=json)


def prepare(
    inputs: InputPaths,
    /,
    *,
    tokenizer: str,
    out: Path,
    field: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    limit: str | None = None,
    bos: bool | None = None,
    eos: bool = True,
    eos_id: int | None = None,
    shard: str | None = None,
    shards: int | None = None,
    slurm: SlurmFlags = NO_SLURM,
    json: JsonFlag = False,
) -> None:
    """Turn raw text into token files. The same command continues after an interruption.

    Parameters
    ----------
    inputs
        Text, JSONL (also compressed), Parquet or Arrow files, folders or globs.
    tokenizer
        A folder, file or hub id, or `bytes`.
    out
        The folder to write.
    field
        The key or column that holds the text. Default: text, else content.
    encoding
        That of the text files, such as cp1254. Default: UTF-8, else the one that is detected.
    sheet
        The sheet of an xlsx file. Default: each visible one that has the columns.
    limit
        Use at most this many documents.
    bos
        Put BOS before each document. Default: if the tokenizer adds one.
    eos
        Put EOS after each document.
    eos_id
        The id that ends a document, where it is not the tokenizer's EOS.
    shard
        I/N: do the I-th of N shares of the work, with I from 0 to N - 1 (or from 1 to N).
    shards
        With --slurm, the number of tasks in the job array. Default: 1.
    """
    options = slurm.options()
    if (shard if options else shards) is not None:
        raise InputError("Use --shard I/N for one share here, or --slurm --shards N for them all.")
    if eos_id is not None and not eos:
        raise InputError("--eos-id has no effect with --no-eos. Leave one of them out.")
    documents = None if limit is None else _count("--limit", limit)
    with collected(shown=True):
        parts = plan_parts(inputs, out, _read_options(inputs, field, encoding, sheet), documents)
        loaded = load_tokenizer(tokenizer)
        bos = choose_bos(bos, loaded, out)
        encoder = Encoder.of(loaded, bos=bos, eos=eos, eos_id=eos_id)
        if options is None or finished(parts, encoder, out):
            _show_prepared(prepare_parts(parts, encoder, out, _share(shard or "0/1")), out, json)
            return
    for part in parts[:1]:  # A wrong field should not wait in the queue to be found.
        next(part.passages(), None)
    is_local = tokenizer != "bytes" and encoder.tokenizer.revision is None
    flags = {
        "field": field,
        "encoding": encoding,
        "sheet": sheet,
        "limit": documents,
        "eos-id": eos_id,
    }
    arguments = [
        *map(_absolute, inputs),
        f"--tokenizer={_absolute(tokenizer) if is_local else tokenizer}",
        *(f"--{flag}={value}" for flag, value in flags.items() if value is not None),
        "--bos" if bos else "--no-bos",
        *["--no-eos"] * (not eos),
    ]
    job = prepare_job(arguments, out, 1 if shards is None else shards, options)
    submit_and_show(job, dry_run=slurm.dry_run, as_json=json)


def inspect(
    inputs: InputPaths,
    /,
    *,
    show: int = 3,
    tokenizer: Annotated[str | None, Parameter(alias="--model")] = None,
    kind: Literal["auto", "text", "tokens", "examples", "pairs", "prompts"] = "auto",
    field: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    dtype: Literal["uint16", "uint32"] | None = None,
    limit: str | None = None,
    question: str | None = None,
    answer: str | None = None,
    context: str | None = None,
    system: str | None = None,
    ignore: Ignored = None,
    chat_template: str | None = None,
    chat_template_kwargs: str | None = None,
    loss_on: LossOn = "answers",
    seq_len: int | None = None,
    json: JsonFlag = False,
) -> None:
    """Show text, examples or tokens as training reads them.

    Parameters
    ----------
    inputs
        Files, folders or globs.
    show
        How many documents or examples to print.
    tokenizer
        A tokenizer, or a model that has one. Default for prepared files: their own.
    kind
        What the files hold.
    field
        The key or column that holds the text.
    encoding
        That of the text files, such as cp1254. Default: UTF-8, else the one that is detected.
    sheet
        The sheet of an xlsx file. Default: each visible one that has the columns.
    dtype
        The type of the ids in token files without a header.
    limit
        Read at most this many documents or examples.
    question
        The column of questions.
    answer
        The column of answers.
    context
        The column of text that goes before the question.
    system
        The column of system messages.
    ignore
        A column, or a key of messages, that is not to be read. Repeat it for more.
    chat_template
        A Jinja file, a model whose template to take, or `builtin`.
    chat_template_kwargs
        Variables for the template, as JSON: '{"enable_thinking": true}'.
    loss_on
        Which tokens of an example are trained on.
    seq_len
        The length beyond which an example is overlong. Default: where `finetune` would cut it for
        that model, else 1024.
    """
    if show < 0 or (seq_len is not None and seq_len < 1):
        raise InputError("--show must be 0 or more, and --seq-len 1 or more.")
    columns = {"question": question, "answer": answer, "context": context, "system": system}
    keys: dict[str, Any] = {
        "kind": kind,
        "field": field,
        "dtype": dtype,
        "limit": limit,
        "loss_on": loss_on,
    }
    keys |= {"ignore": ignore, "chat_template_kwargs": template_variables(chat_template_kwargs)}
    keys |= {"encoding": encoding, "sheet": sheet}
    spec = validate(SourceSpec, {"path": inputs, **keys, **columns}, folder=None, origin="inspect")
    loaded = load_tokenizer(tokenizer) if tokenizer else None
    holds = kind_of(spec)
    if chat_template and not (loaded and holds == "examples"):
        raise InputError("--chat-template needs --model, and questions or chats to apply to.")
    if holds == "examples":
        if kind not in ("examples", "prompts") and holds_pairs(spec):
            spec = spec.as_pairs()
        loaded = loaded and with_template_of(loaded, chat_template)
        if loaded and chat_template:
            warn_about_missing_tokens(loaded)
        length = seq_len or _longest_row(tokenizer)
        with collected(shown=True):
            examples = inspect_examples(spec, loaded, length, show)
        if json:
            show_result(examples.as_dict(), "", as_json=True)
        else:
            print_examples(examples)
        return
    if seq_len is not None:
        raise InputError("--seq-len applies only to examples. Leave it out.")
    with collected(shown=True):
        found = (inspect_tokens if holds == "tokens" else inspect_text)(spec, loaded, show)
    result = asdict(found)
    result |= result.pop("figures")
    show_result(result, describe_text(found), as_json=json)


def _read_options(
    inputs: list[str], field: str | None, encoding: str | None, sheet: str | None
) -> ReadOptions:
    keys = {"path": inputs, "field": field, "encoding": encoding, "sheet": sheet}
    return ReadOptions.of(validate(SourceSpec, keys, folder=None, origin="the command"))


def _longest_row(model: str | None) -> int:
    with suppress(InputError):  # It may be a tokenizer alone.
        if model:
            return longest_row(find_model(model).context)
    return DEFAULT_SEQ_LEN


def _count(flag: str, text: str) -> int:
    try:
        count: int = parse_count(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from error
    if count < 1:
        raise InputError(f"{flag} must be 1 or more.")
    return count


def _share(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if match is None:
        raise InputError(f"--shard takes I/N, such as 0/8, and not '{text}'.")
    return int(match[1]), int(match[2])


def _absolute(path: str) -> str:
    return os.fspath(Path(path).expanduser().absolute())


def _show_prepared(manifest: Manifest | None, out: Path, as_json: bool) -> None:
    result: dict[str, Any] = {"path": out, "complete": manifest is not None}
    text = f"This share is done. {out} is complete once the others are."
    if manifest:
        result |= manifest.totals() | {"dtype": manifest.dtype, "shards": len(manifest.shards)}
        text = "{documents:,} documents, {tokens:,} tokens ({dtype}) in {path}".format(**result)
    show_result(result, text, as_json=as_json)

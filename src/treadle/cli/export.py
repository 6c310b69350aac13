"""`treadle export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.errors import EXIT_FAILED, InputError
from treadle.formats.verification import SAMPLE_TEXT
from treadle.plugins.registry import load_plugins

_MOST_CHARACTERS = 1_000_000


def export(
    model: str,
    /,
    *,
    format: Literal["hf", "gguf", "peft"],
    out: Path,
    type: str = "auto",
    verify: Annotated[bool, Parameter(negative="")] = False,
    verify_text: Path | None = None,
    revision: str | None = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> int | None:
    """Write a model for transformers, PEFT or llama.cpp, with its tokenizer and chat template.

    Parameters
    ----------
    model
        A run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id.
    format
        hf is a folder for transformers, gguf a file for llama.cpp, and peft a LoRA run's adapter.
    out
        A new path, or an earlier export that is to be replaced.
    type
        f32, bf16 or f16, and for GGUF also q8_0, q5_0, q4_0, tq2_0 or tq1_0. auto keeps the
        stored type for hf. For GGUF it is f16, or the smallest type that holds a QAT model.
    verify
        Load the export in transformers, PEFT or llama.cpp, and compare it with treadle.
    verify_text
        Verify on the start of this text file, instead of a short built-in text.
    revision
        The branch, tag or commit of a hub model.
    """
    load_plugins(plugin)
    text = _read_start(verify_text) if verify_text else SAMPLE_TEXT

    from treadle.formats.export import export as export_model

    done = export_model(
        model,
        out,
        format=format,
        type=type,
        verify=verify or verify_text is not None,
        verify_text=text,
        revision=revision,
    )
    result = asdict(done) | {"bytes": done.bytes}
    bits = "" if format == "peft" else f", {done.bits_per_weight:.3g} bits a weight in the blocks"
    lines = [
        f"{'Wrote' if done.written else 'Already done:'} {out} ({done.type}, "
        f"{done.bytes / 1e6:,.1f} MB{bits})."
    ]
    if outcome := done.verification:
        result["verification"] = {
            "runtime": outcome.runtime,
            "findings": outcome.findings,
            "problems": outcome.problems,
        }
        result |= {"verified": outcome.passed, **outcome.figures}
        verdict = {True: "Verified.", False: "Verification FAILED.", None: "Not verified."}
        lines += [*outcome.findings, *outcome.problems, verdict[outcome.passed]]
    show(result, "\n".join(lines), as_json=json)
    return EXIT_FAILED if outcome and outcome.problems else None


def _read_start(path: Path) -> str:
    from treadle.tables.text_files import open_text

    if not path.is_file():
        raise InputError(f"--verify-text {path} is not a file.")
    with open_text(path) as file:
        return file.read(_MOST_CHARACTERS)

"""`treadle generate`."""

import sys
from typing import Annotated, Literal

from cyclopts import Parameter

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.console import warn
from treadle.plugins.registry import load_plugins
from treadle.text.printable import printable


def generate(
    model: str,
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    max_tokens: int = 128,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16"] = "auto",
    revision: str | None = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> None:
    """Continue a prompt, and print it together with its continuation.

    Parameters
    ----------
    model
        A run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id.
    prompt
        The text to continue. An empty one starts a new document.
    max_tokens
        Stop after this many tokens, if the model has not ended the text before.
    temperature
        0 always takes the likeliest token.
    top_k
        Draw only from this many of the likeliest tokens.
    top_p
        Draw only from the likeliest tokens whose probabilities add up to this.
    repetition_penalty
        Above 1, tokens that have already occurred become less likely. Try 1.1 against loops.
    seed
        The same seed gives the same text.
    device
        auto, cpu, mps, cuda or cuda:N.
    precision
        auto is bf16 where the hardware computes in it.
    revision
        The branch, tag or commit of a hub model.
    """
    from treadle.inference.loading import load
    from treadle.model.generate import Sampling

    load_plugins(plugin)
    sampling = Sampling(temperature, top_k, top_p, seed, repetition_penalty)
    loaded = load(model, device, precision, revision)
    ids = loaded.prompt_ids(prompt)
    pieces = loaded.stream(ids, max_tokens=max_tokens, sampling=sampling)
    if len(ids) + max_tokens > loaded.stored.context:
        warn(f"Text may be poor beyond the model's context of {loaded.stored.context} tokens.")
    if json:
        show({"prompt": prompt, "text": "".join(pieces)}, "", as_json=True)
        return
    print(prompt, end="", flush=True)
    for piece in pieces:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()

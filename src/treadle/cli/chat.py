"""`treadle chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.console import note, warn
from treadle.plugins.registry import load_plugins
from treadle.text.printable import printable


def chat(
    model: str,
    /,
    *,
    system: str | None = None,
    max_tokens: int = 512,
    temperature: float = 0.0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16"] = "auto",
    revision: str | None = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> None:
    """Talk to a model. Each line of standard input is a message; /new forgets the chat so far.

    Parameters
    ----------
    model
        A run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id.
    system
        A system message to begin with.
    max_tokens
        End a reply after this many tokens, if the model has not ended it before.
    temperature
        0 always takes the likeliest token.
    top_p
        Draw only from the likeliest tokens whose probabilities add up to this.
    repetition_penalty
        Above 1, tokens that have already occurred become less likely. Try 1.1 against loops.
    seed
        The same seed gives the same replies.
    device
        auto, cpu, mps, cuda or cuda:N.
    precision
        auto is bf16 where the hardware computes in it.
    revision
        The branch, tag or commit of a hub model.
    """
    from treadle.inference.conversation import Conversation
    from treadle.inference.loading import load
    from treadle.model.generate import Sampling

    load_plugins(plugin)
    sampling = Sampling(temperature, None, top_p, seed, repetition_penalty)
    loaded = load(model, device, precision, revision)
    if not loaded.tokenizer.chat_template:
        warn(f"{model} has no chat template, so it was probably never trained to answer.")
    conversation = Conversation(loaded, system=system, max_tokens=max_tokens, sampling=sampling)
    transcript = list(conversation.messages)
    for line in _messages():
        if line == "/new":
            conversation.reset()
            continue
        try:
            for piece in conversation.reply(line):
                if not json:
                    print(printable(piece), end="", flush=True)
        except KeyboardInterrupt:  # At a terminal, Ctrl-C breaks off only the reply.
            if not sys.stdin.isatty():
                raise
        transcript += conversation.messages[-2:]
        if not json:
            print(flush=True)
        if conversation.was_cut:
            warn(
                f"the reply was cut at {max_tokens} tokens. Raise --max-tokens or, if it went "
                "round in circles, --repetition-penalty (try 1.1)."
            )
    if json:
        show({"messages": transcript}, "", as_json=True)


def _messages() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        note("Type a message. /new starts over; /quit or Ctrl-D ends.")
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() editing and a history.
    prompt = "> " if at_terminal and sys.stdout.isatty() else ""
    endings = (EOFError, KeyboardInterrupt) if at_terminal else (EOFError,)
    with suppress(*endings):
        while (line := input(prompt).strip()) != "/quit":
            if line:
                yield line

"""A chat template in place of a tokenizer's own."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from treadle.console import warn
from treadle.errors import InputError
from treadle.text.chat import chat_format, ensure_chat_template
from treadle.text.messages import ChatRefused
from treadle.text.tokenizer import Tokenizer, load_tokenizer
from treadle.text.tokenizer_settings import read_template

BUILT_IN = "builtin"
_CONTROL_TOKEN = re.compile(r"<(?:[|\uff5c][^\s<>]+|[^\s<>]+\||\w+_of_turn)>")
_warn_once = cache(warn)


def with_template_of(tokenizer: Tokenizer, name: str | None) -> Tokenizer:
    """The tokenizer with the template of a Jinja file, a model, a tokenizer, or `builtin`."""
    if name is None:
        return tokenizer
    if name == BUILT_IN:
        return ensure_chat_template(tokenizer.with_chat_template(None))
    path = Path(name).expanduser()
    if path.is_file() and path.suffix not in (".json", ".model"):
        other = tokenizer.with_chat_template(read_template(path))
    elif path.suffix in (".jinja", ".jinja2", ".j2"):
        raise InputError(f"The chat template {name} does not exist.")
    else:
        donor = load_tokenizer(name)
        other = replace(
            tokenizer, chat_template=donor.chat_template, named_templates=donor.named_templates
        )
    if not (other.chat_template or "").strip():
        raise InputError(f"{name} holds no chat template. Name a Jinja file, or a model with one.")
    return other


def warn_about_missing_tokens(tokenizer: Tokenizer) -> None:
    """A template that was written for another vocabulary spells tokens that this one lacks."""
    chat = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
    with suppress(ChatRefused):
        spelled = dict.fromkeys(_CONTROL_TOKEN.findall(chat_format(tokenizer).prompt_text(chat)))
        if missing := [text for text in spelled if text not in tokenizer.added_tokens]:
            _warn_once(
                f"the chat template writes {', '.join(missing)}, which the vocabulary lacks. They "
                "are trained as ordinary text and end no reply, unless `special_tokens` lists them."
            )

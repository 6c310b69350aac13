"""A chat template in place of a tokenizer's own."""

from dataclasses import replace
from pathlib import Path

from treadle.errors import InputError
from treadle.text.chat import ensure_chat_template
from treadle.text.tokenizer import Tokenizer, load_tokenizer
from treadle.text.tokenizer_settings import read_template

BUILT_IN = "builtin"


def with_template_of(tokenizer: Tokenizer, name: str | None) -> Tokenizer:
    """`name` is a Jinja file, a model or tokenizer that has a template, or `builtin`."""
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

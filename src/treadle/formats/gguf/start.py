"""What llama.cpp is told to put before a text.

It has one switch for BOS and one for the space, and uses both for plain text and for chats. Where
those need different settings, a model with a chat template gets what its chats need.
"""

from dataclasses import dataclass

from treadle.console import warn
from treadle.formats.verification import sample_chats
from treadle.text.chat import prompt_ids
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizer_classes import adds_space


@dataclass(frozen=True)
class TextStart:
    bos: bool
    space: bool
    """llama.cpp then also puts one after each added token."""


def text_start(tokenizer: Tokenizer) -> TextStart:
    bos, space = tokenizer.adds_bos, adds_space(tokenizer.backend)
    for chat in sample_chats(tokenizer)[:1]:
        first = prompt_ids(tokenizer, chat)[0]
        bos = bos and first == tokenizer.bos_id
        if (token := tokenizer.backend.id_to_token(first)) in tokenizer.added_tokens:
            after_token = tokenizer.encode_with_specials(f"{token}a")[1:]
            space = space and after_token == tokenizer.encode("a")
    return TextStart(bos, space)


def left_to_the_user(tokenizer: Tokenizer, start: TextStart) -> str:
    """What a plain prompt must bring itself, in words; empty if nothing."""
    lacks_bos = tokenizer.adds_bos and not start.bos
    lacks_space = adds_space(tokenizer.backend) and not start.space
    bos = [tokenizer.named_tokens["bos_token"]] if lacks_bos else []
    return " and ".join([*bos, "a space"] if lacks_space else bos)


def warn_about_plain_text(tokenizer: Tokenizer, start: TextStart) -> None:
    if lacking := left_to_the_user(tokenizer, start):
        warn(
            f"So that chats keep their tokens, llama.cpp is told not to put {lacking} before a "
            f"text. Begin a prompt that is no chat with {lacking} yourself."
        )

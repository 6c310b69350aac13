"""The tokens that side files add to a vocabulary, in the order in which transformers adds them."""

from typing import Any

from tokenizers import AddedToken, Tokenizer

from treadle.errors import InputError
from treadle.text.tokenizer_settings import (
    TOKENIZER_CONFIG,
    SideFiles,
    listed_tokens,
    token_text,
)

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED_FIRST = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def numbered_tokens(side: SideFiles) -> dict[int, AddedToken]:
    """The tokens of `added_tokens_decoder` or added_tokens.json, by the ids that they claim."""
    special = {token_text(token) for token in _named_tokens(side.config)}
    try:
        stated = {
            id_: {"content": text, "special": text in special}
            for text, id_ in side.added_ids.items()
        } | (side.config.get("added_tokens_decoder") or {})
        return dict(sorted({int(id_): _token(entry) for id_, entry in stated.items()}.items()))
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise InputError(
            f"{side.folder}: added_tokens.json must give each token its id, and "
            f"added_tokens_decoder in {TOKENIZER_CONFIG} each id its token. Copy them again."
        ) from error


def add_stated_tokens(backend: Tokenizer, side: SideFiles, *, match_raw_text: bool) -> None:
    """Add the tokens that the side files state.

    With `match_raw_text`, tokens are found before the normalizer has put in its spaces.
    """
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    numbered = numbered_tokens(side)
    if side.added_ids:  # The file has no flags, so the backend's own stand.
        numbered = {id_: token for id_, token in numbered.items() if token.content not in present}
    tokens = {token.content: token for token in numbered.values()}
    for stated in _named_tokens(side.config):
        if (text := token_text(stated)) and text not in present and text not in tokens:
            entry = stated if isinstance(stated, dict) else {"content": text}
            tokens[text] = _token(entry | {"special": True})
    if match_raw_text:
        tokens = {
            text: _token(t.__getstate__() | {"normalized": False}) for text, t in tokens.items()
        }
    backend.add_tokens([t for text, t in tokens.items() if repr(t) != repr(present.get(text))])
    for id_, token in numbered.items():
        if (actual := backend.token_to_id(token.content)) != id_:
            side.warn(
                f"{token.content} is declared as id {id_}, but the vocabulary makes it {actual}, "
                "here and in transformers. Check that these files belong together."
            )
            break


def _named_tokens(config: dict[str, Any]) -> list[Any]:
    keys = dict.fromkeys([*_NAMED_FIRST, *(key for key in config if key.endswith("_token"))])
    return [*(config.get(key) for key in keys), *listed_tokens(config)]


def _token(entry: dict[str, Any]) -> AddedToken:
    text = entry["content"]
    flags = {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry}
    return AddedToken(text, **flags)

"""SentencePiece `.model` files, as Llama 1 and 2 and Mistral ship them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from treadle.errors import InputError
from treadle.extras import require
from treadle.text.tiktoken_ranks import merges_by_priority

SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2


def convert_sentencepiece(
    content: bytes,
    path: Path,
    names: Mapping[int, str] | None = None,
    *,
    legacy: bool = True,
    symbols_are_added: bool = False,
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the names of its BOS, EOS, unknown and padding tokens.

    `names` renames placeholders. With `legacy` a space also goes after each added token, and with
    `symbols_are_added` the user-defined symbols are such tokens.
    """
    proto = _parse(content, path)
    known = {piece.piece for piece in proto.pieces}
    for id_, name in (names or {}).items():
        if 0 <= id_ < len(proto.pieces) and name not in known:
            proto.pieces[id_].piece = name
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise InputError(
            f"{path}: only BPE and unigram models that put spaces before words are supported."
        )
    backend = Tokenizer(_bpe(proto) if trainer.model_type == _BPE else _unigram(proto))
    backend.normalizer = normalizers.Sequence(_normalizers(spec, legacy=legacy))
    backend.decoder = space_decoder(prefix=spec.add_dummy_prefix)
    splits = _splits(proto)
    if spec.add_dummy_prefix and not legacy:
        splits.insert(0, pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False))
    if splits:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    specials = [piece.piece for piece in proto.pieces if piece.type in (_UNKNOWN, _CONTROL)]
    backend.add_special_tokens([AddedToken(piece, normalized=False) for piece in specials])
    if symbols_are_added:
        symbols = [piece.piece for piece in proto.pieces if piece.type == _USER_DEFINED]
        backend.add_tokens([AddedToken(piece, normalized=False) for piece in symbols])
    roles = {
        f"{role}_token": getattr(trainer, f"{role}_piece") for role in ("bos", "eos", "unk", "pad")
    }
    return backend, {role: piece for role, piece in roles.items() if piece in specials}


def space_decoder(*, prefix: bool) -> decoders.Decoder:
    """Undoes the marking of spaces, and with `prefix` drops the one before the text."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix))])


def _parse(content: bytes, path: Path) -> Any:
    require("sentencepiece", extra="sentencepiece", purpose=f"Reading {path}")
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(content)
    except Exception:  # protobuf's DecodeError, from a package that has no types here.
        proto.Clear()
    if not proto.pieces:
        raise InputError(
            f"{path} is not a tokenizer.json, a SentencePiece model or a tiktoken rank file."
        )
    return proto


def _bpe(proto: Any) -> models.BPE:
    by_score = sorted((p for p in proto.pieces if p.type == _NORMAL), key=lambda p: -p.score)
    return models.BPE(
        {piece.piece: id_ for id_, piece in enumerate(proto.pieces)},
        merges_by_priority({piece.piece: order for order, piece in enumerate(by_score)}),
        unk_token=proto.trainer_spec.unk_piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        # A user-defined piece has no merges, and must be looked up whole.
        ignore_merges=any(piece.type == _USER_DEFINED for piece in proto.pieces),
    )


def _unigram(proto: Any) -> models.Unigram:
    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    return models.Unigram(scored, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)


def _splits(proto: Any) -> list[pre_tokenizers.PreTokenizer]:
    def literal(text: str) -> str:
        return "".join(f"\\x{{{ord(letter):x}}}" for letter in text)

    whole = sorted((p.piece for p in proto.pieces if p.type == _USER_DEFINED), key=len)
    patterns = {"isolated": [literal(piece) for piece in reversed(whole)]}
    if proto.trainer_spec.model_type == _UNIGRAM:
        # `tokenizers` would match text to pieces such as <s> and <0x41>, unless it is cut apart.
        others = [p.piece for p in proto.pieces if p.type not in (_NORMAL, _USER_DEFINED)]
        patterns["merged_with_previous"] = [f"{literal(p[0])}(?={literal(p[1:])})" for p in others]
    return [pre_tokenizers.Split(Regex("|".join(p)), how) for how, p in patterns.items() if p]


def _normalizers(spec: Any, *, legacy: bool) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix and legacy:
        steps.append(normalizers.Prepend(SPACE))
    return [*steps, normalizers.Replace(" ", SPACE)]

"""SentencePiece `.model` files, as Llama 1 and 2 and Mistral ship them."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from treadle.errors import InputError
from treadle.extras import require
from treadle.text.tiktoken_ranks import merges_by_priority

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2


def convert_sentencepiece(content: bytes, path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the names of its BOS, EOS, unknown and padding tokens."""
    proto = _parse(content, path)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise InputError(
            f"{path}: only BPE and unigram models that put spaces before words are supported."
        )
    backend = Tokenizer(_bpe(proto) if trainer.model_type == _BPE else _unigram(proto))
    backend.normalizer = normalizers.Sequence(_normalizers(spec))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(
        [*steps, decoders.Strip(" ", left=int(spec.add_dummy_prefix))]
    )
    if splits := _splits(proto):
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    specials = [piece.piece for piece in proto.pieces if piece.type in (_UNKNOWN, _CONTROL)]
    backend.add_special_tokens([AddedToken(piece, normalized=False) for piece in specials])
    roles = {
        f"{role}_token": getattr(trainer, f"{role}_piece") for role in ("bos", "eos", "unk", "pad")
    }
    return backend, {role: piece for role, piece in roles.items() if piece in specials}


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


def _normalizers(spec: Any) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return [*steps, normalizers.Replace(" ", _SPACE)]

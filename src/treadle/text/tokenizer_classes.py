"""What the `tokenizer_class` of transformers adds to a tokenizer's files.

transformers 5 keeps only the vocabulary of a family's tokenizer, and builds the rest from the
class and its settings.
"""

import json
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from treadle.text.byte_level import END_OF_TEXT, QWEN_PATTERN
from treadle.text.sentencepiece_model import SPACE, space_decoder
from treadle.text.tokenizer_settings import SideFiles

# A text that most differences between two ways of splitting show in. Fingerprints depend on it.
PROBE = (
    "It's 1234567.89;  WE'VE  paid\tcamelCase_x(y)!\r\n\n   \u00e9 e\u0301 \ufb01 \uff21 日本語 🙂 "
)
GENERIC, LLAMA, GPT2, QWEN = (
    "PreTrainedTokenizer",
    "LlamaTokenizer",
    "GPT2Tokenizer",
    "Qwen2Tokenizer",
)
_SAME_AS = {"TokenizersBackend": GENERIC, "CodeLlamaTokenizer": LLAMA}
_DEFAULT_TOKENS = {
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    GPT2: dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    QWEN: dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
}


def declared_class(side: SideFiles) -> str | None:
    name = side.config.get("tokenizer_class") or side.model.get("tokenizer_class")
    return str(name).removesuffix("Fast") if name else None


def class_of(side: SideFiles) -> str:
    """The class that `AutoTokenizer` picks, which for some models is not the declared one."""
    declared, family = declared_class(side), side.model.get("model_type")
    if family == "qwen2" or (family == "qwen3" and not declared):
        return QWEN
    if family == "mistral" or not declared:
        return GENERIC
    return _SAME_AS.get(declared, declared)


def default_tokens(backend: Tokenizer, side: SideFiles) -> dict[str, str]:
    """The roles that the class fills where the settings do not."""
    kind = class_of(side)
    defaults = _DEFAULT_TOKENS.get(kind, {}) if kind == declared_class(side) else {}
    return {key: text for key, text in defaults.items() if backend.token_to_id(text) is not None}


def is_byte_level(backend: Tokenizer) -> bool:
    return "ByteLevel" in f"{backend.pre_tokenizer!r} {backend.decoder!r}"


def apply_class(backend: Tokenizer, side: SideFiles) -> None:
    kind, prefix = class_of(side), side.config.get("add_prefix_space")
    if kind == LLAMA and not is_byte_level(backend):
        _apply_llama(backend, side.config)
    elif kind in (GPT2, QWEN):
        _apply_byte_level(backend, kind, side)
    elif kind not in (GENERIC, LLAMA):
        side.warn(f"treadle does not know the class {kind}, and takes the files as they are.")
    if isinstance(prefix, bool) and prefix != adds_space(backend):
        side.warn(
            f"add_prefix_space is not used, since the tokenizer itself puts "
            f"{'no' if prefix else 'a'} space before a text."
        )


def adds_space(backend: Tokenizer) -> bool:
    """Whether the rules put a space before a text that has none."""
    text = backend.normalizer.normalize_str("a") if backend.normalizer else "a"
    words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else []
    return bool((words[0][0] if words else text).startswith((SPACE, "Ġ", " ")))


def set_byte_level_rules(backend: Tokenizer, kind: str, *, prefix: bool = False) -> None:
    """Split text as the class GPT2 or QWEN does."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=kind == GPT2)
    words = pre_tokenizers.Split(Regex(QWEN_PATTERN), behavior="isolated")
    backend.pre_tokenizer = to_bytes if kind == GPT2 else pre_tokenizers.Sequence([words, to_bytes])
    backend.normalizer = None if kind == GPT2 else normalizers.NFC()
    backend.decoder = decoders.ByteLevel()


def has_qwens_rules(backend: Tokenizer) -> bool:
    """Whether the class QWEN would rebuild this very tokenizer."""
    model, qwen = backend.model, Tokenizer(models.BPE())
    if not isinstance(model, models.BPE) or model.ignore_merges or model.byte_fallback:
        return False
    set_byte_level_rules(qwen, QWEN)
    return _splitting(backend) == _splitting(qwen)


def _splitting(backend: Tokenizer) -> list[Any]:
    def without_offsets(step: dict[str, Any]) -> dict[str, Any]:
        return step | {"trim_offsets": None}

    stages = (backend.normalizer, backend.pre_tokenizer)
    return [s and json.loads(s.__getstate__(), object_hook=without_offsets) for s in stages]


def _apply_llama(backend: Tokenizer, config: dict[str, Any]) -> None:
    prefix = config.get("add_prefix_space") in (None, True)
    scheme = "never" if not prefix else "always" if config.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = space_decoder(prefix=prefix)
    if isinstance(backend.model, models.BPE):
        backend.model.ignore_merges = False
        backend.model.byte_fallback = True


def _apply_byte_level(backend: Tokenizer, kind: str, side: SideFiles) -> None:
    """Many models name these classes and were trained with other rules, so the file's stand."""
    prefix, stage = bool(side.config.get("add_prefix_space")), backend.pre_tokenizer
    steps: Any = stage if isinstance(stage, pre_tokenizers.Sequence) else [stage]
    last = [None, *steps][-1]
    if isinstance(last, pre_tokenizers.ByteLevel) and kind == declared_class(side):
        last.add_prefix_space = prefix
    rebuilt = Tokenizer(backend.model)
    set_byte_level_rules(rebuilt, kind, prefix=prefix)
    own = Tokenizer(backend.model)
    own.normalizer, own.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    if own.encode(PROBE).ids != rebuilt.encode(PROBE).ids:
        side.warn(
            f"transformers 5 splits text by the rules of {kind}, and the tokenizer has others. "
            "treadle keeps the tokenizer's own, as transformers 4 does, and so do its exports."
        )

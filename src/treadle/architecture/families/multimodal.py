"""A release that holds a language model beside other parts, which are left out."""

from dataclasses import dataclass
from typing import Any

from treadle.architecture.families.config import Config
from treadle.architecture.families.family import Family

_SHARED_KEYS = (
    *("tie_word_embeddings", "quantization_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


@dataclass(frozen=True)
class Multimodal:
    model_type: str
    class_name: str
    text: Family
    other_modules: tuple[str, ...]
    ignored_keys: tuple[str, ...] = ()
    """Of the text's settings, those that transformers does not apply within this class."""

    def text_config(self, config: Config) -> dict[str, Any]:
        """The `config.json` that the language model would have alone."""
        config.expect_class(self.class_name)
        return {
            **{
                k: v for k, v in config.section("text_config").items() if k not in self.ignored_keys
            },
            **{key: config[key] for key in _SHARED_KEYS if config.get(key) is not None},
            "model_type": self.text.model_type,
            "architectures": [self.text.class_name],
        }

    def text_name(self, name: str) -> str | None:
        """A tensor's name within the language model, or None if it is of another part."""
        if name.removeprefix("model.").startswith(self.other_modules):
            return None
        return name.removeprefix("language_model.").replace("model.language_model.", "model.")

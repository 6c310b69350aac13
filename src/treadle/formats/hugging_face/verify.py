"""Checking an exported folder in transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.console import without_logged_warnings
from treadle.formats.find import StoredModel
from treadle.formats.verification import Verification, sample_chats
from treadle.model.build import build_model
from treadle.model.weights import Region, Weights
from treadle.text.chat import chat_format, prompt_ids
from treadle.text.tokenizer import Tokenizer

LOADING: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
"""transformers' default attention lacks Gemma 2's cap, and a narrower type rounds constants."""
_TOKENS = 256
_TOLERANCE = 1e-4
"""Of the largest logit, or of 1 if that is smaller: fp32's rounding grows with the values."""


@dataclass(frozen=True)
class _Rounded:
    weights: Weights
    dtype: torch.dtype

    def read(self, name: str, region: Region = ()) -> Tensor:
        return self.weights.read(name, region).to(self.dtype)


@torch.inference_mode()
def verify_folder(
    folder: Path, model: StoredModel, tokenizer: Tokenizer, dtype: torch.dtype, text: str
) -> Verification:
    """The two sides compute in turn, in fp32 on the CPU, from weights rounded to `dtype`."""
    with without_logged_warnings():
        import transformers.modeling_utils

    transformers.utils.logging.disable_progress_bar()
    outcome = Verification(f"transformers {transformers.__version__}")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode_with_specials(text)
    outcome.compare_tokens("the text", ids, theirs(text, add_special_tokens=False)["input_ids"])
    for chat in sample_chats(tokenizer)[-1:]:
        found = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        if "strftime_now" in str(tokenizer.chat_template):  # It prints today, and we a fixed day.
            found = theirs(chat_format(tokenizer).prompt_text(chat), add_special_tokens=False)
        outcome.compare_tokens("a chat", prompt_ids(tokenizer, chat), list(found["input_ids"]))

    def load() -> Any:
        reloaded, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, **LOADING
        )
        for kind in ("missing", "unexpected"):
            if names := sorted(loading[f"{kind}_keys"]):
                outcome.record(f"transformers finds tensors {kind}: {names[:3]}.", fine=False)
        return reloaded

    weights = _Rounded(model.weights(), dtype)
    compare_logits(outcome, model, weights, ids, load, model.shape.vocab_size)
    return outcome


@torch.no_grad()
def compare_logits(
    outcome: Verification,
    model: StoredModel,
    weights: Weights,
    ids: list[int],
    load_theirs: Callable[[], Any],
    vocab_size: int,
) -> None:
    tokens = torch.tensor([ids[: min(_TOKENS, model.context)]])
    # Spread over the whole context, because wrong RoPE settings show only at a distance.
    positions = torch.linspace(0, model.context - 1, tokens.shape[1]).long()[None]
    expected = _our_logits(model, weights, tokens, positions)[..., :vocab_size]
    theirs = load_theirs()(tokens, attention_mask=torch.ones_like(tokens), position_ids=positions)
    logits = theirs.logits[..., :vocab_size]
    difference = outcome.figures["max_logit_difference"] = float((logits - expected).abs().max())
    outcome.record(
        f"The largest logit difference is {difference:.1e}, over {tokens.shape[1]} tokens at "
        f"positions up to {model.context - 1:,}.",
        fine=difference <= _TOLERANCE * max(1.0, float(expected.abs().max())),
    )


def _our_logits(model: StoredModel, weights: Weights, tokens: Tensor, at: Tensor) -> Tensor:
    decoder = build_model(model.shape, weights)
    return decoder.logits(decoder.hidden(tokens, positions=at))

"""Sentence embeddings, from a model in the layout of sentence-transformers."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.console import without_logged_warnings
from treadle.errors import InputError
from treadle.files import read_json

with without_logged_warnings():
    import transformers.modeling_utils
    from transformers import AutoModel, AutoTokenizer

_BATCH = 32
_CHARACTERS_PER_TOKEN = 16  # Generous; it spares tokenizing a whole book for its first lines.
_POOLINGS = ("mean_tokens", "cls_token", "lasttoken")


class Embedder:
    """Turns the beginning of each text into a unit vector."""

    def __init__(self, folder: Path, max_tokens: int | None = None) -> None:
        self._pooling = _pooling(folder)
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, padding_side="right"
            )
            model = AutoModel.from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{folder} is not an embedding model with safetensors weights that transformers "
                f"loads without running the model's own code: {reason}"
            ) from error
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model = model.to(self._device, torch.float32).eval()
        positions = getattr(model.config, "max_position_embeddings", 512)
        longest = min(self._tokenizer.model_max_length, positions)
        if max_tokens and max_tokens > longest:
            raise InputError(f"--max-tokens is {max_tokens}, but this model reads only {longest}.")
        settings = folder / "sentence_bert_config.json"
        usual = read_json(settings).get("max_seq_length") if settings.exists() else None
        self._max_tokens = max_tokens or min(usual or longest, 512)

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        starts = [text.strip()[: self._max_tokens * _CHARACTERS_PER_TOKEN] for text in texts]
        order = np.argsort([len(start) for start in starts], kind="stable")  # Less padding.
        batches = np.array_split(order, -(-len(order) // _BATCH))
        vectors = torch.cat([self._embed([starts[i] for i in batch]) for batch in batches])
        return vectors.numpy()[np.argsort(order)]

    def _embed(self, texts: list[str]) -> torch.Tensor:
        inputs = self._tokenizer(
            texts, padding=True, truncation=True, max_length=self._max_tokens, return_tensors="pt"
        ).to(self._device)
        states, mask = self._model(**inputs).last_hidden_state, inputs["attention_mask"]
        if self._pooling == "cls_token":
            pooled = states[:, 0]
        elif self._pooling == "lasttoken":
            pooled = states[torch.arange(len(texts)), mask.sum(dim=1) - 1]
        else:
            pooled = (states * mask.unsqueeze(-1)).sum(dim=1)
        return torch.nn.functional.normalize(pooled, dim=-1).cpu()


def _pooling(folder: Path) -> str:
    """How the model's authors pool its states. A plain encoder gets the mean."""
    listing = folder / "modules.json"
    try:
        modules = json.loads(listing.read_bytes()) if listing.exists() else []
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{listing} is not a list of sentence-transformers modules.") from error
    modes = ["mean_tokens"]
    if "Pooling" in paths:
        config = read_json(folder / paths["Pooling"] / "config.json")
        prefix = "pooling_mode_"
        modes = [k.removeprefix(prefix) for k, on in config.items() if k.startswith(prefix) and on]
        if named := config.get("pooling_mode"):
            modes = [{"mean": "mean_tokens", "cls": "cls_token"}.get(str(named), str(named))]
    extra = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
    if extra or len(modes) != 1 or modes[0] not in _POOLINGS:
        raise InputError(
            f"{folder} uses {' and '.join(extra or modes) or 'no pooling'}. Choose a model that "
            "only pools by the mean, the first token or the last token."
        )
    return modes[0]

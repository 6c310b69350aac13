"""Meta's format: `params.json` beside one `consolidated` file for each model-parallel rank."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.architecture.families.config import Config
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.files import read_json
from treadle.formats.description import Description, Place, checked_shape
from treadle.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from treadle.model.weights import Weights

PARAMS = "params.json"
_WEIGHT_FILE = re.compile(r"consolidated(\.\d+)?\.(pth|safetensors)")
_READ_KEYS = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size", "norm_eps"),
    *("hidden_dim", "multiple_of", "ffn_dim_multiplier", "weight_tying", "tied_embeddings"),
    *("rope_theta", "use_scaled_rope", "rope_scale_factor", "sliding_window"),
    *("max_seq_len", "max_seqlen", "max_position_embeddings"),
}
_TRAINING_KEYS = {"max_batch_size", "init_base_std", "init_std_factor", "seed"}
# The file does not say how far its RoPE is stretched. Llama 3.2 1B and 3B, known here by their
# width and depth, have a factor of 32 in their Hugging Face releases, and the others 8.
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0}


def describe(place: Place) -> Description:
    origin = f"{place}/{PARAMS}"
    params = Config(read_json(place.folder / PARAMS), origin)
    if isinstance(params.get("model"), dict):  # lingua stores its whole training configuration.
        params = params.section("model")
    for key, value in params.items():
        if key not in _READ_KEYS | _TRAINING_KEYS and value not in (None, False, -1):
            raise params.unsupported(key, "the plain Llama and Mistral architectures")
    width, layers, heads = (params.count(k) for k in ("dim", "n_layers", "n_heads"))
    factor = params.get("rope_scale_factor", _ROPE_FACTORS.get((width, layers), 8.0))
    values = {
        "width": width,
        "layers": layers,
        "heads": heads,
        "kv_heads": params.count("n_kv_heads", heads),
        "head_dim": params.count("head_dim", width // heads),
        "ffn": _ffn(params, width),
        "vocab_size": _vocab_size(params, place),
        "tie_embeddings": params.get("weight_tying", params.get("tied_embeddings", False)),
        "norm_eps": params.get("norm_eps", 1e-5),
        "rope_theta": params.get("rope_theta", 10_000.0),
        "rope_scaling": {"factor": factor} if params.get("use_scaled_rope") else None,
    }
    window = params.count("sliding_window") if params.get("sliding_window") else None
    shape = checked_shape(values | {"window": window and {"size": window}}, origin)
    return Description(shape=shape, context=window or _context(params, shape))


def find_tokenizer(place: Place) -> Path | None:
    """Meta's first two generations share one tokenizer, in the folder above each model."""
    place.download("tokenizer.model", "tokenizer.json")
    folder = place.folder
    files = (folder / "tokenizer.json", folder / "tokenizer.model", folder / "../tokenizer.model")
    return next((path.absolute() for path in files if path.is_file()), None)


def _ffn(params: Config, width: int) -> int:
    multiplier = params.get("ffn_dim_multiplier") or 1
    if not isinstance(multiplier, int | float) or not 0 < multiplier < 1000:
        raise InputError(
            f"{params.origin}: ffn_dim_multiplier must be a number between 0 and 1000."
        )
    multiple = params.count("multiple_of", 256)
    unrounded = int(multiplier * (8 * width // 3))
    return params.count("hidden_dim", -(-unrounded // multiple) * multiple)


def _vocab_size(params: Config, place: Place) -> int:
    if params.get("vocab_size", -1) != -1:
        return params.count("vocab_size")
    tokenizer = find_tokenizer(place)
    if tokenizer is None:
        raise InputError(
            f"{params.origin} leaves vocab_size to the tokenizer. Put tokenizer.model beside it, "
            "or write the size into the file."
        )
    return load_tokenizer(tokenizer).vocab_size


def _context(params: Config, shape: Shape) -> int:
    for key in ("max_seq_len", "max_seqlen", "max_position_embeddings"):
        if params.get(key):
            return params.count(key)
    if shape.rope_scaling:
        return 131_072
    if shape.rope_theta > 10_000:
        return 8192
    return 4096 if shape.norm_eps == 1e-5 else 2048  # Llama 2 and Llama 1.


@dataclass(frozen=True)
class MetaFiles:
    place: Place
    shape: Shape

    def fetch(self) -> list[Path]:
        self.place.download("consolidated*")
        files = sorted(p for p in self.place.folder.iterdir() if _WEIGHT_FILE.fullmatch(p.name))
        if not files:
            raise InputError(
                f"{self.place} has {PARAMS} but no consolidated.00.pth or consolidated.safetensors."
                " Put the weights beside it."
            )
        return [path for path in files if path.suffix == ".safetensors"] or files

    def open(self) -> "Weights":
        from treadle.formats.meta.reader import MetaWeights

        return MetaWeights(self.fetch(), self.shape, self.place)

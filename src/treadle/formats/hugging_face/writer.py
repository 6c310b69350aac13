"""Writing a folder that transformers 4 and 5 load."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from treadle.architecture.families import family_of
from treadle.architecture.families.storage import Stacking
from treadle.architecture.shape import Shape
from treadle.errors import InputError
from treadle.files import write_json
from treadle.formats.description import Description
from treadle.formats.hugging_face.config import CONFIG, GENERATION_CONFIG, to_config
from treadle.formats.hugging_face.reader import INDEX_FILE, SINGLE_FILE
from treadle.model.weights import Weights
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizer_classes import has_qwens_rules
from treadle.text.tokenizer_settings import NO_CODE

FloatType = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[FloatType, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
SHARD_BYTES = 5 * 10**9
_HEADER_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_Sizes = dict[str, tuple[int, ...]]


def write_model(
    folder: Path,
    shape: Shape,
    weights: Weights,
    tokenizer: Tokenizer,
    *,
    context: int,
    levels: int | None = None,
    stop_ids: Sequence[int] = (),
    dtype: FloatType = "fp32",
    sampling: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    base_type: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Fill an existing empty folder, holding one tensor in memory at a time."""
    model = Description(
        shape=shape,
        context=context,
        levels=levels,
        stop_ids=tuple(dict.fromkeys([*stop_ids, *tokenizer.stop_ids])),
        sampling=sampling or {},
        settings=settings or {},
        base_type=base_type,
    )
    is_qwens = has_qwens_rules(tokenizer.backend)
    base = model.settings.get("model_type")
    family = family_of(shape, base, has_qwens_tokenizer=is_qwens)
    tensors, zeros = family.stackings(shape), family.zero_tensors(shape)

    def read(name: str) -> Tensor:
        return torch.zeros(zeros[name]) if name in zeros else _stack(tensors[name], weights)

    sizes = {name: stacking.size for name, stacking in tensors.items()}
    _write_weights(folder, sizes | zeros, read, DTYPES[dtype], shard_bytes)
    changes: dict[str, Any] = {}
    if family.imposes_tokenizer and not is_qwens:
        # Only beside an entry here, which it then ignores, does transformers 5 take our class.
        changes["auto_map"] = NO_CODE
    if context > model.settings.get("max_position_embeddings", context):
        changes["model_max_length"] = context
    replace(tokenizer, settings={**tokenizer.settings, **changes}).save(folder)
    config = to_config(model, family, str(DTYPES[dtype]).removeprefix("torch."))
    for file, values in zip(
        (CONFIG, GENERATION_CONFIG), _with_ids(config, model, tokenizer), strict=True
    ):
        write_json(folder / file, values)


def _stack(stacking: Stacking, weights: Weights) -> Tensor:
    region = () if stacking.expert is None else (slice(stacking.expert, stacking.expert + 1),)
    parts = [weights.read(spec.name, region) for spec in stacking.specs]
    if stacking.is_interleaved:
        return torch.stack([part.movedim(1, -1) for part in parts], dim=-1).flatten(-2)
    return torch.cat(parts, stacking.row_dim) if len(parts) > 1 else parts[0]


def _with_ids(
    config: dict[str, Any], model: Description, tokenizer: Tokenizer
) -> tuple[dict[str, Any], dict[str, Any]]:
    """config.json and generation_config.json. The base model's ids stand, but for new stops."""
    stops = list(model.stop_ids)
    ends = {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    # Left out, the padding id would be a family's default, which may lie outside the vocabulary.
    config = {"bos_token_id": tokenizer.bos_id, "pad_token_id": None, **ends, **config}
    generation = {key: config[key] for key in ("bos_token_id", "eos_token_id")}
    pads = (config.get("pad_token_id"), tokenizer.pad_id, *stops)
    generation["pad_token_id"] = next((p for p in pads if isinstance(p, int) and p >= 0), None)
    generation |= model.sampling
    known = generation["eos_token_id"]
    if any(stop not in (known if isinstance(known, list) else [known]) for stop in stops):
        return config | ends, generation | ends
    return config, generation


def narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in another type, refused if that type cannot hold it."""
    result = tensor.detach().to(dtype).contiguous()
    if not result.isfinite().all():
        if tensor.isfinite().all():
            raise InputError(f"{name} has values too large for 16 bits. Choose a wider --type.")
        raise InputError(f"{name} holds values that are not finite, so the model is damaged.")
    return result


def _write_weights(
    folder: Path, sizes: _Sizes, read: Callable[[str], Tensor], dtype: torch.dtype, shard_bytes: int
) -> None:
    shards: list[_Sizes] = [{}]
    filled = total = 0
    for name, size in sizes.items():
        length = math.prod(size) * dtype.itemsize
        if filled and filled + length > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = size
        filled, total = filled + length, total + length
    if len(shards) == 1:
        _write_safetensors(folder / SINGLE_FILE, sizes, read, dtype)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(folder / file, shard, read, dtype)
        weight_map |= dict.fromkeys(shard, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_safetensors(
    path: Path, sizes: _Sizes, read: Callable[[str], Tensor], dtype: torch.dtype
) -> None:
    """The library's own writer wants all of a file's tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, size in sizes.items():
        end = start + math.prod(size) * dtype.itemsize
        header[name] = {"dtype": _HEADER_TYPES[dtype], "shape": size, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, size in sizes.items():
            tensor = narrowed(name, read(name), dtype).view(size)
            file.write(tensor.view(torch.uint8).numpy().data)

"""Writing a GGUF file one tensor at a time, and reading its weights back."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGUFReader, GGUFWriter, LlamaFileType, RopeScalingType
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize
from torch import Tensor

from treadle.architecture.families import gguf_of
from treadle.architecture.parameters import ParameterSpec, stacked_size
from treadle.architecture.rope import Rope
from treadle.architecture.shape import Shape
from treadle.formats.find import StoredModel
from treadle.formats.gguf.blocks import Bytes, block_size, pack_few_level, stored_bytes
from treadle.formats.gguf.layout import GgufTypes, reorder
from treadle.formats.gguf.tokenizer import add_tokenizer
from treadle.formats.hugging_face.writer import narrowed
from treadle.formats.ownership import BLANK_STAMP
from treadle.model.rope import frequencies
from treadle.model.weights import Region
from treadle.ownership import EXPORT_KEY
from treadle.text.tokenizer import Tokenizer

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def write_gguf(path: Path, model: StoredModel, tokenizer: Tokenizer, layout: GgufTypes) -> None:
    shape, gguf = model.shape, gguf_of(model.shape)
    tensors, divisors = gguf.tensors(shape), _rope_divisors(shape)
    with closing(GGUFWriter(path, gguf.architecture)) as writer:
        writer.add_string(EXPORT_KEY, BLANK_STAMP)
        _add_settings(writer, model, layout.main)
        _add_options(writer, shape)
        add_tokenizer(writer, tokenizer, shape.vocab_size, model.stop_ids)
        weights = model.weights()

        def encoded(spec: ParameterSpec) -> Bytes:
            tensor = reorder(shape, spec.name, weights.read(spec.name))
            if spec.kind == "norms" and shape.zero_centered_norms:
                tensor = tensor.float() + 1
            levels = model.levels if spec.kind == "matrices" else None
            return _encode(spec.name, tensor, layout.types[spec.name], levels).reshape(-1)

        for name, specs in tensors.items():
            _announce(writer, name, stacked_size(specs), layout.types[specs[0].name])
        for name, values in divisors.items():
            _announce(writer, name, (len(values),), Type.F32)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for specs in tensors.values():
            writer.write_tensor_data(np.concatenate([encoded(spec) for spec in specs]))
        for values in divisors.values():
            writer.write_tensor_data(values.numpy())


def _rope_divisors(shape: Shape) -> dict[str, Tensor]:
    """llama.cpp has two kinds of scaling only as what divides each frequency."""
    scaling = shape.rope_scaling
    if scaling and scaling.name == "llama3":
        plain, scaled = (Rope(shape.rope_size, shape.rope_theta, s) for s in (None, scaling))
        return {"rope_freqs.weight": frequencies(plain) / frequencies(scaled)}
    if scaling and scaling.name == "longrope":
        return {
            "rope_factors_long.weight": torch.tensor(scaling.long_factor),
            "rope_factors_short.weight": torch.tensor(scaling.short_factor),
        }
    return {}


def _add_options(writer: GGUFWriter, shape: Shape) -> None:
    gguf, scaling = gguf_of(shape), shape.rope_scaling
    if shape.experts:
        writer.add_expert_count(shape.experts.count)
        writer.add_expert_used_count(shape.experts.active)
        writer.add_expert_feed_forward_length(shape.ffn)
    if shape.window and gguf.pattern:
        writer.add_sliding_window(shape.window.size)
    if scaling and scaling.name in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(scaling.name))
        writer.add_rope_scaling_factor(scaling.factor)
    if scaling and scaling.name in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(scaling.original_context)
    if scaling and scaling.name == "longrope":
        writer.add_rope_scaling_attn_factors(scaling.magnitude)
    for key, value in gguf.settings.items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{gguf.architecture}.{key}", value)  # type: ignore[arg-type]


def _add_settings(writer: GGUFWriter, model: StoredModel, main: Type) -> None:
    shape = model.shape
    writer.add_name(Path(model.name).absolute().name)
    writer.add_file_type(LlamaFileType["ALL_F32" if main == Type.F32 else f"MOSTLY_{main.name}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(model.context)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.rope_size)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    for theirs, key in _SAMPLING.items():
        value = model.sampling.get(theirs)
        if isinstance(value, int | float) and value >= 0:
            if key == "top_k":
                writer.add_int32(f"general.sampling.{key}", int(value))
            else:
                writer.add_float32(f"general.sampling.{key}", float(value))


def _announce(writer: GGUFWriter, name: str, size: tuple[int, ...], kind: Type) -> None:
    length = stored_bytes(kind, math.prod(size))
    writer.add_tensor_info(name, size, np.dtype(np.float32), length, raw_dtype=kind)


def _encode(name: str, tensor: Tensor, kind: Type, levels: int | None) -> Bytes:
    if kind == Type.F16:
        return narrowed(name, tensor, torch.float16).view(torch.uint8).numpy()
    values = narrowed(name, tensor, torch.float32).numpy()
    if levels:
        return pack_few_level(name, values, levels, kind)
    return quantize(values, kind).view(np.uint8)


class GgufWeights:
    """An exported file's weights as the `gguf` package decodes them, under our names."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self._shape = shape
        self._tensors = {tensor.name: tensor for tensor in GGUFReader(path).tensors}
        self._places = {
            spec.name: (name, sum(earlier.size[0] for earlier in specs[:number]))
            for name, specs in gguf_of(shape).tensors(shape).items()
            for number, spec in enumerate(specs)
        }
        self.quantized = any(block_size(t.tensor_type) > 1 for t in self._tensors.values())

    def read(self, name: str, region: Region = ()) -> Tensor:
        spec, (key, row) = self._shape.table()[name], self._places[name]
        stored = self._tensors[key]
        tensor = torch.tensor(dequantize(stored.data[row : row + spec.size[0]], stored.tensor_type))
        if spec.kind == "norms" and self._shape.zero_centered_norms:
            tensor -= 1
        return reorder(self._shape, name, tensor, back=True)[region]

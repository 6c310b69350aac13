"""Writing a GGUF file one tensor at a time, and reading its weights back."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGUFReader, GGUFWriter, LlamaFileType
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize
from torch import Tensor

from treadle.architecture.families import gguf_of
from treadle.architecture.shape import Shape
from treadle.formats.find import StoredModel
from treadle.formats.gguf.blocks import Bytes, block_size, pack_few_level, stored_bytes
from treadle.formats.gguf.layout import GgufTypes, gguf_name, reorder
from treadle.formats.gguf.tokenizer import add_tokenizer
from treadle.formats.hugging_face.writer import narrowed
from treadle.formats.ownership import BLANK_STAMP
from treadle.model.attention import rope_frequencies
from treadle.model.weights import Region
from treadle.ownership import EXPORT_KEY
from treadle.text.tokenizer import Tokenizer

_ROPE_DIVISORS = "rope_freqs.weight"
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def write_gguf(path: Path, model: StoredModel, tokenizer: Tokenizer, layout: GgufTypes) -> None:
    shape = model.shape
    with closing(GGUFWriter(path, gguf_of(shape).architecture)) as writer:
        writer.add_string(EXPORT_KEY, BLANK_STAMP)
        _add_settings(writer, model, layout.main)
        add_tokenizer(writer, tokenizer, shape.vocab_size, model.stop_ids)
        weights = model.weights()
        for name, size in shape.tensors().items():
            _announce(writer, gguf_name(shape, name), size, layout.types[name])
        if shape.rope_scaling:
            _announce(writer, _ROPE_DIVISORS, (shape.head_dim // 2,), Type.F32)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, kind in layout.types.items():
            tensor = reorder(shape, name, weights.read(name))
            levels = model.levels if shape.table()[name].kind == "matrices" else None
            writer.write_tensor_data(_encode(name, tensor, kind, levels))
        if shape.rope_scaling:
            unscaled = rope_frequencies(shape.model_copy(update={"rope_scaling": None}))
            writer.write_tensor_data((unscaled / rope_frequencies(shape)).numpy())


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
    writer.add_rope_dimension_count(shape.head_dim)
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
        self.quantized = any(block_size(t.tensor_type) > 1 for t in self._tensors.values())

    def read(self, name: str, region: Region = ()) -> Tensor:
        stored = self._tensors[gguf_name(self._shape, name)]
        tensor = torch.tensor(dequantize(stored.data, stored.tensor_type))
        return reorder(self._shape, name, tensor, back=True)[region]

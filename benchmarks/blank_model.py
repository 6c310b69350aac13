"""A base model of any size for the LoRA benchmark, which takes neither time nor disk."""

import json
import math

from treadle.recipe.model import Model


def llama_settings(job):
    shape = job["shape"]
    return {
        "vocab_size": shape["vocab_size"],
        "hidden_size": shape["width"],
        "intermediate_size": shape["ffn"],
        "num_hidden_layers": shape["layers"],
        "num_attention_heads": shape["heads"],
        "num_key_value_heads": shape["kv_heads"],
        "tie_word_embeddings": shape["tie_embeddings"],
        "max_position_embeddings": job["seq_len"],
    }


def write_blank_model(folder, job):
    """Its weights are a hole in a sparse file."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **llama_settings(job)}))
    entries, end = {}, 0
    for name, size in Model(**job["shape"]).shape().tensors().items():
        start, end = end, end + 2 * math.prod(size)
        entries[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder


def draw_on_device(worker, _prepared):
    """In place of reading that model, since a GPU multiplies zeros faster than real weights."""
    for part in worker.parts:
        part.master.normal_(mean=part.master.dim() == 1, std=0.02)

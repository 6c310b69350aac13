"""The table is true of the decoder, and nothing else knows what a name means."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import treadle
from support.models import SHAPES, random_weights, tiny_shape
from treadle.model.build import build_model

SOURCE = Path(treadle.__file__).parent
# The importers' tables of keys quote other trainers' defaults.
MAY_NAME = ("architecture/*.py", "architecture/*/*.py", "importers/*_keys.py")
NAME = re.compile(
    r"_proj\b|layernorm|lm_head|embed_tokens|self_attn|\bmlp\b|\b[qk]_norm\b|model\.norm\b"
    r"|\.layers\.|inv_freq|^\.?(lora_[ab]|lora_rows)$"
)


def named_parameters(code):
    """The strings in some code that hold a part of a parameter's name. Docstrings may."""
    nodes = list(ast.walk(ast.parse(code)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
    return [text for text in texts if isinstance(text, str) and NAME.search(text)]


def test_only_the_table_and_the_families_spell_a_parameters_name():
    assert named_parameters('"""q_proj"""\nname.endswith("o_proj.weight")') == ["o_proj.weight"]
    files = set(SOURCE.rglob("*.py")) - {file for glob in MAY_NAME for file in SOURCE.glob(glob)}
    found = {str(file): named_parameters(file.read_text()) for file in files}
    assert not {file: names for file, names in found.items() if names}, "Ask the ParameterSpec."


@pytest.mark.parametrize("name", SHAPES)
def test_the_counts_are_those_of_the_decoder(name):
    shape = tiny_shape(**SHAPES[name])
    model = build_model(shape, random_weights(shape))
    for spec, block in zip(shape.blocks(), model.blocks, strict=True):
        assert spec.parameters == sum(parameter.numel() for parameter in block.parameters())
    with FlopCounterMode(display=False) as counter:
        model.logits(model.hidden(torch.zeros(1, 8, dtype=torch.long)))
    matmuls = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert shape.flops_per_token(0) == pytest.approx(3 * matmuls / 8, rel=0.01)

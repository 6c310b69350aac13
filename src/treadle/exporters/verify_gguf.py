"""Checking an exported GGUF file: its weights, and llama.cpp's tokens and perplexity."""

import json
import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from treadle.errors import TreadleError
from treadle.exporters.gguf_file import GgufWeights
from treadle.exporters.gguf_layout import is_block_matrix
from treadle.exporters.verification import Verification
from treadle.model.build import build_model
from treadle.model.stored import StoredModel
from treadle.model.weights import Weights
from treadle.recipe.model import Shape
from treadle.text.tokenizer import Tokenizer

_PROGRAMS = ("llama-tokenize", "llama-perplexity")
_LONGEST_CHUNK = 512
_SHORTEST_CHUNK = 4
_MOST_TOKENS = 16_384
_TOLERANCE = 0.03
"""llama.cpp rounds activations to eight bits beside quantized weights, which moves the
perplexity of a short text by a percent or so. A wrong layout multiplies it."""


def verify_gguf(path: Path, model: StoredModel, tokenizer: Tokenizer, text: str) -> Verification:
    installed = all(map(shutil.which, _PROGRAMS))
    outcome = Verification("llama.cpp" if installed else None)
    source, exported = model.weights(), GgufWeights(path, model.shape)
    _compare_matrices(outcome, model, source, exported)
    if not installed:
        outcome.record(
            f"llama.cpp did not run the file, because {' and '.join(_PROGRAMS)} are not on the "
            "PATH. conda-forge and Homebrew have them in the package llama.cpp."
        )
        return outcome
    text = text.rstrip("\n")  # llama-perplexity drops a last newline, and llama-tokenize keeps it.
    start = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    ids = start + tokenizer.encode(text)
    length = max(_SHORTEST_CHUNK, min(_LONGEST_CHUNK, model.context, len(ids) // 2))
    chunks = torch.tensor(ids[: min(len(ids), _MOST_TOKENS) // length * length]).view(-1, length)
    if start:
        chunks[:, 0] = start[0]
    with tempfile.TemporaryDirectory() as scratch:
        text_file = Path(scratch, "text.txt")
        text_file.write_bytes(text.encode())
        files = ["-m", str(path), "-f", str(text_file), "--no-escape"]
        listed = _run("llama-tokenize", r"^(\[[\d, ]*\])$", *files, "--ids", "--no-parse-special")
        outcome.compare_tokens("the text", ids, json.loads(listed))
        sizes = ["-c", str(length), "-b", str(length), "--chunks", str(len(chunks))]
        threads = ["-t", str(torch.get_num_threads())]
        theirs = float(_run("llama-perplexity", r"estimate: PPL = (\S+)", *files, *sizes, *threads))
    original, stored = (_perplexity(model.shape, w, chunks) for w in (source, exported))
    outcome.figures |= {
        "perplexity": original,
        "perplexity_exported": stored,
        "perplexity_llama_cpp": theirs,
    }
    outcome.record(
        f"Perplexity over {len(chunks)} chunks of {length} tokens: {theirs:.4f} in llama.cpp, "
        f"{stored:.4f} in treadle with the file's weights ({theirs / stored - 1:+.2%}), "
        f"{original:.4f} with the model's own ({theirs / original - 1:+.2%}).",
        fine=abs(theirs / stored - 1) <= _TOLERANCE,
    )
    return outcome


def _compare_matrices(
    outcome: Verification, model: StoredModel, source: Weights, exported: Weights
) -> None:
    names = filter(is_block_matrix, model.shape.tensors())
    largest = max(float((exported.read(name) - source.read(name)).abs().max()) for name in names)
    outcome.figures["max_weight_difference"] = largest
    detail = f"to within {largest:.1e}" if largest else "exactly"
    outcome.record(f"The blocks' matrices read back {detail}.", fine=not (model.levels and largest))


@torch.inference_mode()
def _perplexity(shape: Shape, weights: Weights, chunks: torch.Tensor) -> float:
    """As llama-perplexity defines it: only the second half of each chunk is scored."""
    decoder = build_model(shape, weights)
    half = chunks.shape[1] // 2
    losses = [
        F.cross_entropy(decoder.logits(decoder.hidden(chunk[None])[0, half:-1]), chunk[half + 1 :])
        for chunk in chunks
    ]
    return math.exp(torch.stack(losses).mean())


def _run(program: str, answer: str, *arguments: str) -> str:
    """What the pattern `answer` finds in the program's output."""
    done = subprocess.run(
        [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    output = (done.stderr + b"\n" + done.stdout).decode(errors="replace")
    found = re.search(answer, output, re.MULTILINE)
    if done.returncode or found is None:
        last_lines = "\n".join(output.strip().splitlines()[-5:])
        raise TreadleError(f"The file is written, but {program} failed on it:\n{last_lines}")
    return found[1]

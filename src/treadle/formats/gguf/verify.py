"""Checking an exported GGUF file: its weights, and llama.cpp's tokens and predictions."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.formats.find import StoredModel
from treadle.formats.gguf import llama_cpp
from treadle.formats.gguf.start import TextStart, left_to_the_user, text_start
from treadle.formats.gguf.writer import GgufWeights
from treadle.formats.verification import Verification, sample_chats
from treadle.model.build import build_model
from treadle.model.decoder import Decoder
from treadle.model.weights import Weights
from treadle.text.chat import chat_format, prompt_ids
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizer_classes import adds_space

_LONGEST_CHUNK = 512
_SHORTEST_CHUNK = 4
_MOST_TOKENS = 16_384
_SPARE_CONTEXT = 256
_SET_BY_LLAMA_CPP = ("strftime_now", "date_string", "enable_thinking")
# Beside quantized weights llama.cpp rounds activations to eight bits, and these allow for that.
_PERPLEXITY_TOLERANCE = 0.03
_DIVERGENCE_TOLERANCE = 0.02


def verify_gguf(path: Path, model: StoredModel, tokenizer: Tokenizer, text: str) -> Verification:
    outcome = Verification("llama.cpp" if llama_cpp.is_installed() else None)
    source, exported = model.weights(), GgufWeights(path, model.shape)
    _compare_matrices(outcome, model, source, exported)
    if outcome.runtime is None:
        outcome.record(
            "llama.cpp did not run the file, because its programs are not "
            f"on the PATH. It needs {', '.join(llama_cpp.PROGRAMS)}. "
            "conda-forge and Homebrew have them in the package llama.cpp."
        )
        return outcome
    text = text.rstrip("\n")  # llama-perplexity drops a last newline, and llama-tokenize keeps it.
    told = text_start(tokenizer)
    start = tokenizer.opening_ids if told.bos else []
    ids = start + tokenizer.encode(text)
    length = max(_SHORTEST_CHUNK, min(_LONGEST_CHUNK, model.context, len(ids) // 2))
    chunks = torch.tensor(ids[: min(len(ids), _MOST_TOKENS) // length * length]).view(-1, length)
    if start:
        chunks[:, 0] = start[0]
    with tempfile.TemporaryDirectory() as scratch:
        theirs = llama_cpp.LlamaCpp(
            path, Path(scratch, "text"), length, torch.get_num_threads(), exported.quantized
        )
        spaced = adds_space(tokenizer.backend) and not told.space and not text.startswith(" ")
        theirs.text.write_bytes((f" {text}" if spaced else text).encode())
        lacking = left_to_the_user(tokenizer, told)
        what = f"the text, to which it does not add {lacking}," if lacking else "the text"
        outcome.compare_tokens(what, ids, theirs.tokens())
        _compare_chats(outcome, tokenizer, replace(theirs, text=Path(scratch, "chat")), told)
        if not outcome.problems:
            outcome.figures["perplexity"] = _perplexity(build_model(model.shape, source), chunks)
            _compare_predictions(outcome, build_model(model.shape, exported), theirs, chunks)
    return outcome


def _compare_chats(
    outcome: Verification, tokenizer: Tokenizer, theirs: llama_cpp.LlamaCpp, start: TextStart
) -> None:
    """A long chat as we render it, and a question as llama.cpp's own template engine does."""
    chats = sample_chats(tokenizer)
    if not chats:
        if tokenizer.chat_template:
            outcome.record("No chat was compared, since the template takes none of the usual form.")
        return
    rendered = chat_format(tokenizer).prompt_text(chats[-1])
    bos = tokenizer.named_tokens["bos_token"] if start.bos else ""
    theirs.text.write_bytes(rendered.removeprefix(bos).encode())  # As llama.cpp's chats do.
    ours = prompt_ids(tokenizer, chats[-1])
    outcome.compare_tokens("a chat", ours, theirs.tokens(parse_special=True))
    if len(chats[0]) > 1:
        return
    theirs.text.write_bytes(chats[0][0]["content"].encode())
    ours = prompt_ids(tokenizer, chats[0])
    found = theirs.question_tokens(context=2 * len(ours) + _SPARE_CONTEXT)
    own = [name for name in _SET_BY_LLAMA_CPP if name in str(tokenizer.chat_template)]
    if own and found != ours:
        outcome.record(f"llama.cpp runs the chat template, with its own {' and '.join(own)}.")
    else:
        outcome.compare_tokens("a question, through the chat template,", ours, found)


def _compare_matrices(
    outcome: Verification, model: StoredModel, source: Weights, exported: Weights
) -> None:
    names = (spec.name for spec in model.shape.matrices())
    largest = max(float((exported.read(name) - source.read(name)).abs().max()) for name in names)
    outcome.figures["max_weight_difference"] = largest
    detail = f"to within {largest:.1e}" if largest else "exactly"
    outcome.record(f"The blocks' matrices read back {detail}.", fine=not (model.levels and largest))


def _compare_predictions(
    outcome: Verification, ours: Decoder, theirs: llama_cpp.LlamaCpp, chunks: Tensor
) -> None:
    """`ours` has the file's weights, so that what a lossy type costs is not taken for a fault."""
    figures = outcome.figures
    expected = figures["perplexity_exported"] = _perplexity(ours, chunks)
    predictions = theirs.predictions(len(chunks))
    found = figures["perplexity_llama_cpp"] = predictions.perplexity
    outcome.record(
        f"Perplexity over {len(chunks)} chunks of {chunks.shape[1]} tokens: {found:.4f} in "
        f"llama.cpp, {expected:.4f} in treadle with the file's weights "
        f"({found / expected - 1:+.2%}), {figures['perplexity']:.4f} with the model's own "
        f"({found / figures['perplexity'] - 1:+.2%}).",
        fine=abs(found / expected - 1) <= _PERPLEXITY_TOLERANCE,
    )
    # Errors of both signs cancel in a perplexity, but not here.
    predicted = torch.from_numpy(predictions.log_probabilities)
    target = _scored_logits(ours, chunks[0]).log_softmax(-1)
    target = target.maximum(predicted.amin(-1, keepdim=True)).log_softmax(-1)
    divergence = figures["kl_divergence"] = float(
        F.kl_div(predicted.log_softmax(-1), target, reduction="batchmean", log_target=True)
    )
    outcome.record(
        f"llama.cpp's predictions differ from treadle's by {divergence:.1e} nats a token (KL).",
        fine=divergence <= _DIVERGENCE_TOLERANCE,
    )


def _scored_logits(model: Decoder, chunk: Tensor) -> Tensor:
    return model.logits(model.hidden(chunk[None])[0, len(chunk) // 2 : -1])


def _perplexity(model: Decoder, chunks: Tensor) -> float:
    """With each loss limited as in the logits that llama.cpp saves."""
    losses = []
    for chunk in chunks:
        scores = _scored_logits(model, chunk).log_softmax(-1)
        right = scores.gather(-1, chunk[len(chunk) // 2 + 1 :, None])[:, 0]
        losses.append(-right.maximum(scores.amax(-1) - llama_cpp.LOGIT_RANGE).mean())
    return math.exp(torch.stack(losses).mean())

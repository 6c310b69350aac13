"""The loss on any text, laid out in rows as training lays out its validation data."""

import math
from functools import partial
from typing import Any

import numpy as np

from treadle.data.rows import IGNORED
from treadle.evals.likelihood import row_likelihoods
from treadle.evals.metrics import Scores, ratio
from treadle.evals.scorer import Scorer, check_finite
from treadle.evals.tasks import LossTask
from treadle.recipe.data import DEFAULT_SEQ_LEN, Data

ROWS_IN_MEMORY = 4096


def score_loss(scorer: Scorer, task: LossTask) -> Scores:
    loaded = scorer.loaded
    data = scorer.training_data or Data(
        sources={"text": task.source},
        seq_len=min(DEFAULT_SEQ_LEN, scorer.window),
        bos=loaded.tokenizer.adds_bos,
        validation_fraction=None,
    )
    vocab_size = loaded.model.shape.vocab_size
    source, numbers = task.open(data, loaded.tokenizer, vocab_size)
    token_bytes = np.pad(loaded.tokenizer.token_bytes(), (0, vocab_size))
    work = partial(row_likelihoods, loaded.model)
    examples: list[dict[str, Any]] = []
    for start in range(0, len(numbers), ROWS_IN_MEMORY):
        some = numbers[start : start + ROWS_IN_MEMORY]
        rows = [source.row(number) for number in some]
        found = scorer.batcher.map(work, rows, lambda row: len(row.tokens))
        check_finite(found)
        examples += (
            {
                "index": number,
                "nll": -likelihood.log_probability,
                "tokens": likelihood.tokens,
                "bytes": int(token_bytes[row.targets[row.targets != IGNORED]].sum()),
            }
            for number, row, likelihood in zip(some, rows, found, strict=True)
        )
    return Scores(_summary(examples), examples)


def _summary(examples: list[dict[str, Any]]) -> dict[str, Any]:
    nats, tokens, sizes = ([row[key] for row in examples] for key in ("nll", "tokens", "bytes"))
    loss = ratio("loss", nats, tokens)
    return {
        "count": len(examples),
        "tokens": sum(tokens),
        **loss,
        "perplexity": loss["loss"] and math.exp(min(loss["loss"], 700)),
        **ratio("bits_per_byte", [nll / math.log(2) for nll in nats], sizes),
    }

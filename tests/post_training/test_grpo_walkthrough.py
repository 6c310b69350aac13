"""The first run of docs/grpo.md, at full size."""

from itertools import product
from pathlib import Path

import pytest

from support.docs import pieces
from support.questions import write_jsonl
from treadle.run_folder import RunFolder


@pytest.mark.acceptance
def test_grpo_raises_the_held_out_reward(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"system": "Be brief.", "question": f"What is {a} + {b}?", "answer": a + b}
        for a, b in product(range(1, 31), repeat=2)
    ]
    write_jsonl(Path("train.jsonl"), rows)
    [command] = (piece for piece in pieces("grpo") if piece.kind == "command")
    done = cli(*command.words)
    print(done.err + done.out)
    result = RunFolder(Path("runs/sums")).read_result()
    gain = result.val_metrics["val_reward"] - result.initial_val_metrics["val_reward"]
    assert gain > 0.16  # Three standard errors of 90 answers.

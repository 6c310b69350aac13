import io
import itertools
import sys

import pytest

from support.evals import run_info
from treadle.training.hooks.progress import ProgressSink


def record(step, **more):
    return {"step": step, "loss": 5 / step, "tokens_per_second": 12345.0, **more}


def test_plain_lines_give_loss_speed_and_time_left(tmp_path, capsys):
    clock = itertools.count(0, 20).__next__
    progress = ProgressSink(run_info(tmp_path, ["train.steps=100"]), clock)
    progress.write(record(10))
    progress.write(record(20, mfu=0.4, val_loss=3.0, val_bits_per_byte=1.5))
    progress.write({"step": 20, "eval/nq/count": 9, "eval/nq/f1": 0.25, "eval/nq/f1_stderr": 0.1})
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "step 10/100  loss 0.5000  12.3K tokens/s",
        "step 20/100  loss 0.2500  12.3K tokens/s  MFU 40.0%  2m40s left",
        "step 20: validation loss 3.0000, 1.500 bits per byte",
        "step 20: nq: f1 0.2500",
    ]


def test_fast_runs_print_few_lines_but_always_their_last_and_their_sources(tmp_path, capsys):
    progress = ProgressSink(run_info(tmp_path, ["train.steps=100"]), lambda: 0.0)
    sources = {"share/web": 0.9998, "epochs/web": 0.5, "share/[b]": 0.0002, "epochs/[b]": 4}
    for step in range(1, 61):
        progress.write(record(step, **sources))
    progress.close()
    delivered = "delivered web 99.98% (0.5 epochs), [b] 0.02% (4 epochs)"
    assert [line.partition("  ")[0] for line in capsys.readouterr().err.splitlines()] == [
        "step 1/100",
        f"step 25: {delivered}",
        f"step 50: {delivered}",
        "step 60/100",
    ]


@pytest.mark.parametrize("loss", [None, float("nan")])
def test_a_loss_that_is_not_finite_is_shown(tmp_path, capsys, loss):
    ProgressSink(run_info(tmp_path)).write({"step": 1, "loss": loss})
    assert "loss nan" in capsys.readouterr().err


def test_a_terminal_gets_a_bar_and_is_handed_back(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    progress = ProgressSink(run_info(tmp_path, start_step=4), itertools.count().__next__)
    progress.write(record(5))
    progress.write(record(10, val_loss=2.0))
    progress.close()
    assert sys.stderr is terminal
    for part in ("━", "10/12", "loss 0.5000  12.3K tokens/s  0s left", "validation loss 2.0000"):
        assert part in terminal.getvalue()

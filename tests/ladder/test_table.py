"""Tables of runs as people keep them: whole sweeps, and counts in millions."""

import pytest

from support.questions import write_csv
from treadle.errors import InputError
from treadle.ladder.table import read_runs, read_sizes


@pytest.fixture
def losses(tmp_path):
    def read(columns, *rows):
        rows = [("1M", "20M", *row) for row in rows]
        write_csv(tmp_path / "runs.csv", rows, header=("parameters", "tokens", "loss", *columns))
        return read_runs(tmp_path / "runs.csv").losses.tolist()

    return read


@pytest.mark.parametrize("column", ["lr", "Learning Rate", "optimizer.eps", "config/batch_size"])
def test_a_sweep_enters_at_the_setting_with_the_best_mean(losses, column):
    rows = [(2.9, 0.01), (3.3, 0.01), (3.0, 0.001), (3.02, "1e-3")]
    assert losses([column], *rows) == [3.0, 3.02]


def test_a_seed_that_comes_again_is_another_setting(losses):
    rows = [(3.5, 1, "a"), (3.52, 2, "a"), (3.0, 1, "b"), (3.02, 2, "b")]
    assert losses(["seed", "init"], *rows) == [3.0, 3.02]


def test_a_setting_that_diverged_on_one_seed_comes_last(losses):
    assert losses(["lr"], (2.9, 0.1), ("diverged", 0.1), (3.0, 0.01), ("", 0.01)) == [3.0]
    assert losses(["lr"], (2.9, 0.1), ("nan", 0.1)) == [2.9]


def test_batch_sizes_compete_though_they_round_the_length(tmp_path):
    rows = [("1M", 20_004_864, 3.2, 8), ("1M", 20_054_016, 3.0, 64), ("1M", "40M", 2.9, 8)]
    write_csv(tmp_path / "runs.csv", rows, header=("parameters", "tokens", "loss", "batch"))
    assert read_runs(tmp_path / "runs.csv").losses.tolist() == [3.0, 2.9]


def test_other_columns_leave_rows_as_seeds(losses, capsys):
    assert losses(["name", "train.loss"], (3.0, "a", 2.9), (3.02, "b", 2.8)) == [3.0, 3.02]
    assert capsys.readouterr().err == ""
    with pytest.raises(InputError, match="rows 2, 3 have one size and length"):
        losses(["init"], (3.0, "a"), (3.4, "b"))
    assert losses(["seed"], (3.0, 1), (10.8, 2)) == [3.0, 10.8]
    assert "the seeds in rows 2, 3 differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    "header",
    [("Params (M)", "Tokens (B)"), ("params_m", "tokens_b"), ("Parameters [millions]", "tokens_B")],
)
def test_a_header_gives_the_unit_of_counts_that_have_none(tmp_path, header):
    write_csv(tmp_path / "big.csv", [("12.5", "0.25"), ("7B", "2T")], header=header)
    assert read_sizes(tmp_path / "big.csv") == [(12.5e6, 0.25e9), (7e9, 2e12)]


def test_billions_without_their_unit_are_refused(tmp_path):
    write_csv(tmp_path / "big.csv", [(7, 140)], header=("parameters", "tokens"))
    with pytest.raises(InputError, match="row 2: 'parameters' holds '7'"):
        read_sizes(tmp_path / "big.csv")

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.questions import chat_tokenizer, write_csv, write_model
from treadle.data.examples.drills import Drills
from treadle.data.examples.source import open_examples
from treadle.data.rows import IGNORED, Row
from treadle.planning.finetune import finetune_recipe
from treadle.recipe.data import Data

TOKENIZER = chat_tokenizer(None)
END = TOKENIZER.eos_id
WORKED = [(f"Twice {n}?", f"Take {n}.\nAdd {n} more.\n= {2 * n}") for n in range(100)]


def row_of(answer):
    ids = np.array([*TOKENIZER.encode(f"Q: {answer}"), END])
    return Row(ids[:-1], np.where(np.arange(1, len(ids)) < len("Q: "), IGNORED, ids[1:]))


def drilled(answer, seq_len=1000):
    return Drills.of(1, seq_len, TOKENIZER, range(256)).added_to(row_of(answer))


def is_within(part, whole):
    remaining = iter(whole)
    return all(item in remaining for item in part)


def pairs(row):
    return list(zip(row.tokens.tolist(), row.targets.tolist(), strict=True))


def ways_out(row):
    """The text up to each place where the target is not the token that comes next."""
    differs = (row.targets[:-1] != IGNORED) & (row.targets[:-1] != row.tokens[1:])
    return [
        (TOKENIZER.decode(row.tokens[: place + 1]), TOKENIZER.decode([row.targets[place]]))
        for place in np.flatnonzero(differs)
    ]


@given(st.text("ab12é \n", max_size=40), st.integers(0, 100))
def test_drills_keep_the_example_whole_and_within_its_room(answer, room):
    plain = row_of(answer)
    row = drilled(answer, len(plain.tokens) + room)
    assert len(row.tokens) <= len(plain.tokens) + room
    assert is_within(pairs(plain), pairs(row))
    assert pairs(row)[:3] == pairs(plain)[:3]
    assert row.targets[-1] == END
    assert set(row.targets) <= set(plain.targets)


def test_after_a_repeated_line_the_target_is_the_last_line():
    for _, answer in WORKED:
        texts = [text for text, target in ways_out(drilled(answer)) if target == "="]
        assert any(text.endswith(".\n") and text.count("\n") > 1 for text in texts)


def test_after_a_repeated_last_line_the_target_is_the_end():
    assert ("Q: NoNo", "<|endoftext|>") in ways_out(drilled("No"))
    texts = [text for text, target in ways_out(drilled("a\nNo")) if target == "<|endoftext|>"]
    assert texts[1].endswith("\nNo\nNo")


def test_only_the_asked_share_of_the_training_rows_is_drilled(tmp_path):
    def opened(**keys):
        data = Data(sources={"qa": {"path": str(write_csv(tmp_path / "qa.csv", WORKED)), **keys}})
        return open_examples(data.sources, data, TOKENIZER)["qa"]

    plain, half = opened(), opened(loop_drills=0.5)
    rows = [(plain.train.row(n), half.train.row(n)) for n in range(len(plain.train))]
    assert np.mean([pairs(a) != pairs(b) for a, b in rows]) == pytest.approx(0.5, abs=0.15)
    assert half.train.token_count == sum(len(row.tokens) for _, row in rows)
    assert half.train.fingerprint == opened(loop_drills=0.5).train.fingerprint
    assert half.train.fingerprint != plain.train.fingerprint
    assert half.validation.fingerprint == plain.validation.fingerprint


def test_a_test_file_does_not_take_over_the_drills(tmp_path):
    model, file = write_model(tmp_path / "model"), str(write_csv(tmp_path / "qa.csv", WORKED))
    test = write_csv(tmp_path / "test.csv", [("Another?", "Yes")])
    data = finetune_recipe(str(model), file, [f"data.test={test}"], {"loop_drills": 1}).data
    assert (data.sources["examples"].loop_drills, data.test.loop_drills) == (1, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--loop-drills", 2], "loop_drills"),
        (["--loop-drills", 1, "--loss-on", "all"], "needs loss_on: answers"),
        (["data.test.path=qa.csv", "data.test.loop_drills=1"], "not to validation or test"),
    ],
)
def test_drills_that_cannot_be_done_are_refused(tmp_path, cli, arguments, message):
    model, file = write_model(tmp_path / "model"), write_csv(tmp_path / "qa.csv", WORKED)
    outcome = cli("finetune", model, file, *arguments, "--out", tmp_path / "run")
    assert outcome.code == 2
    assert message in outcome.err

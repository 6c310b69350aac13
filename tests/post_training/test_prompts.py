"""Files of prompts, and the built-in rewards."""

import pytest

from support.questions import write_jsonl
from treadle.data.examples.source import open_all_examples
from treadle.evals.rewards import Attempt, WeightedRewards
from treadle.recipe.data import Data, SourceSpec
from treadle.recipe.objective import Objective
from treadle.text.chat import prompt_ids
from treadle.text.tokenizer import load_tokenizer

TOKENIZER = load_tokenizer("bytes")
SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}
SAID = {"role": "assistant", "content": "4"}


def opened(path):
    spec = SourceSpec(path=str(path), kind="prompts")
    return open_all_examples(spec, Data(sources={"rows": spec}, seq_len=128), TOKENIZER)


@pytest.mark.parametrize(
    ("row", "chat", "references"),
    [
        ({"question": "2 + 2?"}, [ASKED], []),
        ({"question": "2 + 2?", "system": "Be brief.", "answer": 4}, [SYSTEM, ASKED], ["4"]),
        ({"problem": "2 + 2?", "answer": ["4", "four"]}, [ASKED], ["4", "four"]),
        ({"prompt": [SYSTEM, ASKED], "ground_truth": "4"}, [SYSTEM, ASKED], ["4"]),
        ({"prompt": [ASKED], "completion": [SAID]}, [ASKED], ["4"]),
        ({"messages": [ASKED, SAID, ASKED]}, [ASKED, SAID, ASKED], []),
        ({"messages": [ASKED, SAID]}, [ASKED], ["4"]),
        ({"prompt": "2 + 2 = ", "answer": 0}, None, ["0"]),
    ],
)
def test_a_prompt_is_what_inference_gives_and_can_be_saved(tmp_path, row, chat, references):
    source = opened(write_jsonl(tmp_path / "a.jsonl", [row | {"tests": [1, {"a": 2}]}]))
    found = source.row(0)
    assert found.tokens.tolist() == (prompt_ids(TOKENIZER, chat) if chat else list(b"2 + 2 = "))
    assert (found.task.references, found.task.columns) == (references, {"tests": [1, {"a": 2}]})
    saved = write_jsonl(tmp_path / "b.jsonl", [source.examples()[0].as_row()])
    assert opened(saved).fingerprint == source.fingerprint


def test_another_right_answer_makes_other_data(tmp_path):
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [{"question": "Q", "answer": n}]) for n in (1, 2)]
    assert opened(files[0]).fingerprint != opened(files[1]).fingerprint


def test_a_column_of_prompts_loses_only_blank_and_overlong_ones(tmp_path):
    (tmp_path / "a.csv").write_text(
        f'\ufeffQuestion\r\n"One, two?"\r\n" "\r\n{"x" * 200}\r\nZoë?\r\n'
    )
    assert [each.question for each in opened(tmp_path / "a.csv").examples()] == [
        "One, two?",
        "Zoë?",
    ]


@pytest.mark.parametrize(
    ("reward", "text", "right", "score"),
    [
        ("final_answer", "3 + 4 = 7.", "Add them.\n#### 7", 1),
        ("final_answer", "7 or 8", "7", 0),
        ("final_answer", "So \\boxed{1,000}, in 2 steps", "1000", 1),
        ("final_answer", "-7", "7", 0),
        ("final_answer", "The answer is Paris.", "paris", 1),
        ("final_answer", "Paris, or Rome", "Paris", 0),
        ("final_answer", "Room 7", "Apollo 7", 0),
        ("final_answer", "<think>It is 7", "7", 0),
        ("final_answer", "", "Paris", 0),
        ({"pattern": {"regex": "^<a>.+</a>$", "weight": -2}}, "<a>1\n2</a>", "", -2),
        ({"pattern": {"regex": "^<a>.+</a>$"}}, "So <a>1</a>", "", 0),
        ({"json": {"keys": ["a"]}}, '<think>Hm</think> {"a": 1, "b": 2}\n', "", 1),
        ({"json": {"keys": ["a"]}}, '{"b": 2}', "", 0),
        ("json", '{"a": NaN}', "", 0),
        ("json", "7", "", 0),
        pytest.param("json", "[" * 100_000, "", 0, id="deep"),
    ],
)
def test_built_in_rewards(reward, text, right, score):
    rewards = WeightedRewards(Objective(name="grpo", rewards=reward).rewards)
    assert rewards.total(rewards.scores(Attempt(text, references=[right]))) == score

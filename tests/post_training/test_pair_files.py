"""The forms in which published sets of preferences come."""

import json

import pytest

from support.models import small_bpe
from support.questions import answer, chat, write_csv, write_jsonl
from treadle.data.examples.reading import read_examples
from treadle.data.examples.tokenized import tokenize
from treadle.recipe.data import SourceSpec

BEFORE = chat("Hi", "Hello", "Sky?")
GOOD, BAD = answer("Blue"), answer("Green")
CHATS = {
    "prompt and answers as messages": {"prompt": BEFORE, "chosen": [GOOD], "rejected": [BAD]},
    "whole chats": {"chosen": [*BEFORE, GOOD], "rejected": [*BEFORE, BAD]},
    "whole chats beside their prompt": {
        "prompt": "Sky?",
        "chosen": [*BEFORE, GOOD],
        "rejected": [*BEFORE, BAD],
        "messages": [*BEFORE, GOOD],
    },
    "chats that go on from their prompt": {
        "prompt": BEFORE[:2],
        "chosen": [BEFORE[2], GOOD],
        "rejected": [BEFORE[2], BAD],
    },
    "whole chats with keys of their own": {
        "prompt": [BEFORE[0] | {"id": 1}, *BEFORE[1:]],
        "chosen": [BEFORE[0] | {"id": 2}, BEFORE[1] | {"score": 1}, BEFORE[2], GOOD],
        "rejected": [BEFORE[0] | {"id": 3}, BEFORE[1], BEFORE[2] | {"lang": "en"}, BAD],
    },
    "whole chats of which one has a mark": {
        "chosen": [BEFORE[0], BEFORE[1] | {"weight": 0}, BEFORE[2], GOOD],
        "rejected": [*BEFORE, BAD],
    },
    "a rejected answer that is marked as wrong": {
        "prompt": BEFORE,
        "chosen": [GOOD | {"label": True}],
        "rejected": [BAD | {"label": False}],
    },
    "a rejected chat with no answer to learn": {
        "chosen": [*BEFORE, GOOD],
        "rejected": [turn | {"weight": 0} for turn in (*BEFORE, BAD)],
    },
    "ShareGPT": {
        "conversations": [
            {"from": name, "value": turn["content"]}
            for name, turn in zip(("human", "gpt", "human"), BEFORE, strict=True)
        ],
        "chosen": {"from": "gpt", "value": "Blue"},
        "rejected": {"from": "gpt", "value": "Green"},
    },
    "history": {
        "instruction": "Sky?",
        "history": [["Hi", "Hello"]],
        "chosen": "Blue",
        "rejected": "Green",
    },
}


def read(path):
    return read_examples(SourceSpec(path=str(path), kind="pairs"))


@pytest.mark.parametrize("form", CHATS)
def test_only_the_two_last_answers_are_compared(cli, tmp_path, form):
    file = write_jsonl(tmp_path / "pairs.jsonl", [CHATS[form]])
    found = cli("inspect", file, "--model", "bytes", "--json").json
    [(chosen, rejected)] = found["trained"]
    assert (chosen.partition("<")[0], rejected.partition("<")[0]) == ("Blue", "Green")
    [rows] = found["rendered"]
    assert rows[0][0] == rows[1][0]
    assert all(turn["content"] in rows[0][0][0] for turn in BEFORE)
    [example] = read(file).examples
    [again] = read(write_jsonl(tmp_path / "held_out.jsonl", [example.as_row()])).examples
    assert again.as_row() == example.as_row()


def test_both_answers_follow_one_prompt_with_the_keys_of_either_chat(tmp_path):
    [pair] = read(
        write_jsonl(tmp_path / "pairs.jsonl", [CHATS["whole chats with keys of their own"]])
    ).examples
    *prompt, _ = pair.messages
    assert prompt == pair.rejected.messages[:-1]
    assert [turn.get("lang") for turn in prompt] == [None, None, "en"]


def test_texts_without_a_prompt_are_split_as_trl_splits_them(tmp_path):
    from trl import extract_prompt

    rows = [
        {
            "chosen": f"\n\nHuman: Sky?\n\nAssistant: {a}",
            "rejected": f"\n\nHuman: Sky?\n\nAssistant: {b}",
        }
        for a, b in [("Blue", "Green"), ("It is blue", "It isn't")]
    ]
    examples = read(write_jsonl(tmp_path / "pairs.jsonl", rows)).examples
    assert [example.as_row() for example in examples] == list(map(extract_prompt, rows))


def test_both_answers_begin_where_either_merges_with_the_prompt(tmp_path):
    tokenizer = small_bpe()
    word = max((w for w in tokenizer.backend.get_vocab() if w.isascii() and w.isalpha()), key=len)
    row = {"prompt": f"7 8:{word[:-1]}", "chosen": word[-1], "rejected": "!"}
    _, [pair] = tokenize(read(write_jsonl(tmp_path / "pairs.jsonl", [row])), tokenizer, 64)
    assert len(pair.ids) < len(pair.rejected.ids)
    assert pair.trained.argmax() == pair.rejected.trained.argmax() == len(pair.ids) - 2


def test_a_table_with_a_question_and_a_system_message_is_a_chat(tmp_path):
    header = ("System", "Question", "Chosen", "Rejected")
    [pair] = read(
        write_csv(tmp_path / "a.csv", [("Be brief", "Sky?", "Blue", "Green")], header)
    ).examples
    assert [turn["content"] for turn in pair.rejected.messages] == ["Be brief", "Sky?", "Green"]
    assert not pair.is_plain


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Sky?", "chosen": "Blue", "rejected": "Blue"}, "are the same"),
        ({"chosen": [*BEFORE, GOOD], "rejected": [*BEFORE, GOOD]}, "are the same"),
        ({"prompt": "Sky?", "chosen": [GOOD | {"score": 1}], "rejected": [GOOD]}, "are the same"),
        (
            {
                "chosen": [BEFORE[0] | {"name": "Ann"}, GOOD],
                "rejected": [BEFORE[0] | {"name": "Bo"}, BAD],
            },
            "different prompts",
        ),
        ({"prompt": "Sky?", "chosen": "Blue", "rejected": " "}, "is empty"),
        ({"chosen": chat("Sky?", "Blue"), "rejected": chat("Sea?", "Red")}, "different prompts"),
        (
            {"prompt": "Sky?", "chosen": [GOOD], "rejected": chat("Sky?", "Red")},
            "different prompts",
        ),
        ({"prompt": "Sky?", "chosen": [GOOD], "rejected": "Red"}, "the other is not"),
        ({"prompt": "?", "chosen": [GOOD | {"role": "agent"}], "rejected": [BAD]}, "role 'agent'"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        ({"chosen": "Blue", "rejected": "Green"}, "no prompt"),
    ],
)
def test_a_row_that_compares_nothing_is_left_out_with_its_reason(tmp_path, row, reason):
    reading = read(write_jsonl(tmp_path / "pairs.jsonl", [row]))
    assert not reading.examples
    assert reason in reading.unusable[0][1]


def test_the_chosen_answers_alone_can_still_be_fine_tuned_on(cli, tmp_path):
    file = tmp_path / "pairs.json"
    file.write_text(json.dumps([{"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"}]))
    [samples] = cli("inspect", file, "--answer", "chosen", "--json").json["trained"]
    assert samples == ["Blue"]

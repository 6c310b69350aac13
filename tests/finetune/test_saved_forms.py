"""Examples as pandas, `datasets` and published sets really store them."""

import json

import datasets
import pandas
import pytest

from support import questions
from support.hub import serve_hub
from support.questions import PAIRS, answer, call, chat, schema, user, write_csv, write_jsonl
from treadle.data.examples.reading import read_examples
from treadle.errors import InputError
from treadle.recipe.data import SourceSpec


def read(path, **keys):
    return read_examples(SourceSpec(path=str(path), **keys))


def chats(path, **keys):
    return [example.messages for example in read(path, **keys).examples]


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_values_that_datasets_stores_as_json_are_read_as_they_were_given(tmp_path, save):
    calling = answer("", tool_calls=[call("f", "call00001", n=1, unit=None)])
    rows = [
        {"messages": [user("Q"), calling], "tools": [schema("f", "Counts", n="How many")]},
        {"messages": chat("R", "B"), "tools": [schema("g", "Finds", city="Where")]},
    ]
    features = datasets.Features(dict.fromkeys(rows[0], datasets.List(datasets.Json())))
    getattr(datasets.Dataset.from_list(rows, features), save)(str(tmp_path / "saved"))
    assert [example.as_row() for example in read(tmp_path / "saved").examples] == rows


def test_text_that_is_stored_as_json_gets_no_quotes(tmp_path):
    message = {"role": datasets.Value("string"), "content": datasets.Json()}
    rows = [{"messages": chat("Q", [{"type": "text", "text": "A"}])}]
    features = datasets.Features({"messages": datasets.List(message)})
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    assert chats(tmp_path / "a.parquet") == [chat("Q", "A")]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_that_holds_whole_columns_gives_their_rows(tmp_path, name, indent):
    frame, path = pandas.DataFrame(PAIRS, columns=["question", "answer"]), tmp_path / name
    for text in (frame.to_json(indent=indent), json.dumps(frame.to_dict("list"), indent=indent)):
        path.write_text(text)
        assert chats(path) == [chat(*pair) for pair in PAIRS]
    path.write_text(json.dumps({"prompt": [user("Q")], "completion": [answer("A")]}, indent=indent))
    assert chats(path) == [chat("Q", "A")]


def test_a_line_of_code_keeps_its_indentation(tmp_path):
    given = ["    return 1\n", "\n\treturn 1", "    return 1", "  Yes. "]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("Q", text)} for text in given])
    kept = ["    return 1", "\treturn 1", "    return 1", "Yes."]
    assert chats(path) == [chat("Q", text) for text in kept]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"thinking": False}, "'thinking' is false, which is no reasoning"),
        ({"reasoning": "Why.", "thinking": "Otherwise."}, "other reasoning beside 'thinking'"),
    ],
)
def test_a_message_whose_reasoning_is_unclear_is_refused(tmp_path, keys, reason):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [user("Q"), answer("A", **keys)]}])
    assert reason in read(path).unusable[0][1]
    assert len(chats(path, ignore=["thinking"])) == 1


def test_the_first_of_lettered_choices_is_not_the_answer(tmp_path):
    path = write_csv(tmp_path / "a.csv", [("Q", "x", "y", "B")], ("question", "A", "B", "key"))
    with pytest.raises(InputError, match="--answer COLUMN"):
        read(path)


def test_a_broken_second_line_is_blamed_and_not_the_first(tmp_path, cli):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat("Q", "A")}) + "\n{]\n")
    assert "line 2: not valid JSON" in cli("inspect", path).err


def test_a_template_with_tokens_that_the_vocabulary_lacks_is_pointed_out(tmp_path, cli):
    model = questions.write_model(tmp_path / "model")
    turns = "{% for m in messages %}<|im_start|>{{ m.content }}<|over|>{% endfor %}"
    (template := tmp_path / "a.jinja").write_text(turns)
    path = write_csv(tmp_path / "a.csv", PAIRS)
    told = cli("inspect", path, "--model", model, "--chat-template", template).err
    assert "writes <|over|>, which the vocabulary lacks" in told


def test_a_column_that_switches_reasoning_is_not_trained_as_a_thought(tmp_path):
    rows = [{"input": [user("Q")], "output": "A", "reasoning": v} for v in ("off", True, "High")]
    reading = read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [example.messages for example in reading.examples] == [chat("Q", "A")] * 3
    assert reading.unused == {"the column 'reasoning'": 3}


def test_further_answers_of_a_list_are_named(tmp_path):
    rows = [{"question": "Q", "answer": ["Oslo", other]} for other in ("Oslo", "Bergen")]
    reading = read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [example.messages for example in reading.examples] == [chat("Q", "Oslo")] * 2
    assert reading.unused == {"all but the first of a list of answers": 1}


@pytest.fixture(params=["to_parquet", "save_to_disk", "hub"])
def read_back(request, tmp_path, monkeypatch):
    def examples(rows, features):
        dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
        if request.param != "hub":
            getattr(dataset, request.param)(str(tmp_path / "saved"))
            return read(tmp_path / "saved").examples
        dataset.to_parquet(tmp_path / "saved")
        with serve_hub(monkeypatch, tmp_path) as hub:
            hub.files = {"train.parquet": (tmp_path / "saved").read_bytes()}
            spec = SourceSpec(hub="owner/name")
            streamed, kept = (read_examples(spec, str(tmp_path / "cache")) for _ in range(2))
        assert streamed == kept
        return kept.examples

    return examples


def test_classes_are_read_by_their_names(read_back):
    cells = [("Q", 1, 0), ("R", 0, 0), ("Unlabelled", -1, 0), ("Wrong", 0, 1)]
    features = {
        "question": datasets.Value("string"),
        "answer": datasets.ClassLabel(names=["sad", "glad"]),
        "label": datasets.ClassLabel(names=["correct", "incorrect"]),
    }
    examples = read_back([dict(zip(features, row, strict=True)) for row in cells], features)
    assert [example.messages for example in examples] == [chat("Q", "glad"), chat("R", "sad")]


def test_all_of_a_list_of_classes_is_the_answer_and_a_mark_keeps_its_number(read_back):
    features = {
        "question": datasets.Value("string"),
        "answer": datasets.List(datasets.ClassLabel(names=["sad", "glad"])),
        "label": datasets.ClassLabel(names=["bad", "good"]),
    }
    rows = [{"question": "Q", "answer": [1, 0], "label": label} for label in (0, 1)]
    assert [e.messages for e in read_back(rows, features)] == [chat("Q", '["glad", "sad"]')]


def test_a_null_inside_a_json_feature_is_kept(read_back):
    calling = answer("", tool_calls=[call("f", "call00001", n=1, unit=None)])
    rows = [{"messages": [user("Q"), calling]}]
    examples = read_back(rows, {"messages": datasets.List(datasets.Json())})
    assert [example.as_row() for example in examples] == rows


@pytest.mark.parametrize("frame", ["{}", "[{}]", '{{"data": [{}]}}'])
def test_a_row_that_gives_a_key_two_values_is_left_out(tmp_path, frame):
    rows = [
        '{"question": "Q", "answer": "A", "answer": "B"}',
        '{"messages": [{"role": "user", "content": "Q", "role": "assistant", "content": "A"}]}',
        '{"id": 1, "id": 2, "question": "R", "answer": "A", "answer": "A"}',
    ]
    (tmp_path / "a.json").write_text(frame.format(",\n".join(rows)))
    reading = read(tmp_path / "a.json")
    assert [example.messages for example in reading.examples] == [chat("R", "A")]
    assert [reason for _, reason in reading.unusable] == [
        f"the key '{key}' has several values in one object" for key in ("answer", "role")
    ]


@pytest.mark.parametrize(
    "text",
    [
        '{"data": [{"q": "Q", "a": "A"}], "data": [{"q": "R", "a": "B"}]}',
        '{"q": {"0": "Q", "0": "R"}, "a": {"0": "A", "0": "B"}}',
    ],
)
def test_a_repeated_key_that_hides_rows_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match="has several values"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize("held_out", ["Test", "validation"])
def test_a_split_column_with_training_and_held_out_rows_is_refused(tmp_path, held_out):
    rows = [{"question": "Q", "answer": "A", "Split": s} for s in ["train"] * 120 + [held_out]]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(InputError, match="line 121: the column 'Split' has both"):
        read(path)
    assert len(chats(path, ignore=["split"])) == 121
    assert len(chats(write_jsonl(tmp_path / "b.jsonl", rows[-1:]))) == 1

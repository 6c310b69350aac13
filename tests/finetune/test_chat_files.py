"""Tools, reasoning, marks and further columns, from the file to the rows that are trained."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from support import questions
from support.questions import (
    LLAMA_STYLE,
    TOOL_STYLE,
    answer,
    call,
    chat,
    chat_tokenizer,
    result,
    schema,
    user,
    write_csv,
    write_jsonl,
)
from treadle.data.examples.reading import read_examples
from treadle.data.examples.source import open_all_examples
from treadle.data.rows import IGNORED
from treadle.errors import InputError
from treadle.recipe.data import Data, SourceSpec
from treadle.text.tokenizer import load_tokenizer

TOKENIZER = chat_tokenizer(TOOL_STYLE)
END = "<|im_end|>"
TOOLS = [schema("weather", "Today's weather", city="Where")]
CALL = call("weather", "call00001", city="İzmir")
CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "İzmir"}}\n</tool_call>'
TOOL_CHAT = [user("Warm?"), answer("", tool_calls=[CALL]), result("12C", CALL), answer("No.")]
QUICK = ["train.precision=fp32", "logging.report=false", "train.steps=1"]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    from transformers import AutoTokenizer

    TOKENIZER.save(folder := tmp_path_factory.mktemp("tokenizer"))
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def rows_of(tmp_path):
    def rows(*values, tokenizer=TOKENIZER, **keys):
        path = write_jsonl(tmp_path / "rows.jsonl", values)
        data = Data(sources={"a": {"path": str(path), **keys}}, cache_dir=tmp_path / "cache")
        source = open_all_examples(data.sources["a"], data, tokenizer)
        return [source.row(index) for index in range(len(source))]

    return rows


def ids(row):
    return [*row.tokens.tolist(), int(row.targets[-1])]


def trained(rows, tokenizer=TOKENIZER):
    return [tokenizer.decode(row.targets[row.targets != IGNORED]) for row in rows]


def whole(theirs, messages, **variables):
    """Less the line break after the last turn, which nothing is learned from."""
    return theirs.apply_chat_template(messages, return_dict=False, **variables)[:-1]


def read(path, **keys):
    return read_examples(SourceSpec(path=str(path), **keys))


def shared(*turns):
    return [{"from": who, "value": what} for who, what in turns]


AS_TEXT = CALL | {"function": {"name": "weather", "arguments": '{"city":"\\u0130zmir"}'}}
BARE_TOOLS = [tool["function"] for tool in TOOLS]
TOOL_ROWS = {
    "objects": {"messages": TOOL_CHAT, "tools": TOOLS},
    "OpenAI": {
        "messages": [user("Warm?"), answer(None, tool_calls=[AS_TEXT]), *TOOL_CHAT[2:]],
        "tools": json.dumps(TOOLS),
    },
    "OpenAI's functions": {
        "messages": [
            *(user("Warm?"), answer(None, function_call=AS_TEXT["function"])),
            *({"role": "function", "name": "weather", "content": "12C"}, answer("No.")),
        ],
        "functions": BARE_TOOLS,
    },
    "ShareGPT": {
        "conversations": shared(
            *(("human", "Warm?"), ("function_call", json.dumps(CALL["function"]))),
            *(("observation", "12C"), ("gpt", "No.")),
        ),
        "tools": json.dumps(BARE_TOOLS),
    },
    "inline": {"messages": [user("Warm?"), answer(CALL_TEXT), *TOOL_CHAT[2:]], "tools": TOOLS},
}


@pytest.mark.parametrize("row", TOOL_ROWS.values(), ids=TOOL_ROWS)
def test_calls_are_trained_after_their_schemas_and_results_are_not(rows_of, theirs, row):
    rows = rows_of(row)
    assert list(map(ids, rows)) == [whole(theirs, TOOL_CHAT, tools=TOOLS)]
    assert trained(rows) == [f"{CALL_TEXT}{END}No.{END}"]


def test_the_builtin_template_prints_tools(rows_of):
    plain = load_tokenizer("bytes")
    (row,) = rows_of(TOOL_ROWS["objects"], tokenizer=plain)
    assert json.dumps(TOOLS[0]) in plain.decode(row.tokens)
    one_line = CALL_TEXT.replace("\n", "")
    assert trained([row], plain) == [f"{one_line}<|endoftext|>No.<|endoftext|>"]


def test_parquet_adds_no_null_to_arguments_and_schemas(tmp_path):
    other = [user("Time?"), answer("", tool_calls=[call("clock", "call00002", zone="UTC")])]
    rows = [TOOL_ROWS["objects"], {"messages": other, "tools": [schema("clock", "Now", zone="Of")]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [example.as_row() for example in read(tmp_path / "a.parquet").examples] == rows


THOUGHT = "<think>Twice two.</think>4" + END


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("2+2?"), answer("4", reasoning_content="Twice two.")]},
        {"messages": [user("2+2?"), answer("4", thinking="Twice two.")]},
        {"messages": [user("2+2?"), answer("4", reasoning="Twice two.")]},
        {"messages": chat("2+2?", "<think>Twice two.</think>4")},
        {
            "messages": chat(
                "2+2?",
                [{"type": "thinking", "thinking": "Twice two."}, {"type": "text", "text": "4"}],
            )
        },
        {"question": "2+2?", "reasoning": "Twice two.", "answer": "4"},
        {"problem": "2+2?", "solution": "Twice two.", "answer": "4"},
    ],
    ids=["reasoning_content", "thinking", "reasoning", "inline", "parts", "column", "solution"],
)
def test_reasoning_reaches_the_template(rows_of, theirs, row):
    rows = rows_of(row)
    assert ids(rows[0]) == whole(
        theirs, [user("2+2?"), answer("4", reasoning_content="Twice two.")]
    )
    assert trained(rows) == [THOUGHT]


def test_template_variables_reach_the_prompt(rows_of, theirs):
    off, messages = {"enable_thinking": False}, chat("2+2?", "4")
    prompt = theirs.apply_chat_template(messages[:1], add_generation_prompt=True, **off)
    (of_row,) = rows_of({"messages": messages, "chat_template_kwargs": off})
    (of_source,) = rows_of({"messages": messages}, chat_template_kwargs=off)
    assert ids(of_row) == ids(of_source) == prompt["input_ids"] + theirs.encode(f"4{END}")[1:]
    assert trained([of_row]) == [f"4{END}"]
    with pytest.raises(InputError, match="switches thinking off"):
        rows_of({"question": "Q", "reasoning": "R", "answer": "A"}, chat_template_kwargs=off)


def retry(**mark):
    return [user("Q"), answer("Wrong", **mark), user("Again"), answer("Right")]


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": retry(**{key: False})} for key in ("train", "training", "loss", "label")),
        {"messages": retry(weight=0)},
        {"messages": retry(masked=True)},
        {"messages": retry(loss_mask=0)},
        {"messages": retry(), "loss_mask": [0, 0, 0, 1]},
        {"messages": retry(), "loss_mask": "[0, 1]"},
        {"messages": [*retry(weight=0.0), user("Sure?"), answer("No", weight=0)]},
        {"prompt": retry()[:3], "completion": retry()[3:]},
        {"prompt": retry()[:3], "completion": "Right"},
        {"prompt": json.dumps(retry()[:3]), "completion": retry()[3]},
    ],
)
def test_an_answer_that_is_not_to_be_learned_is_only_context(rows_of, theirs, row):
    rows = rows_of(row)
    assert (ids(rows[0]), trained(rows)) == (whole(theirs, retry()), [f"Right{END}"])


@pytest.mark.parametrize("column", ["label", "kto_tag", "weight", "train", "correct"])
@pytest.mark.parametrize(("yes", "no"), [(True, False), (1, 0), ("TRUE", "FALSE"), (1, -1)])
def test_a_row_that_is_not_to_be_learned_is_left_out(tmp_path, column, yes, no):
    rows = [{"q": "Q", "a": text, column: mark} for text, mark in [("Right", yes), ("Wrong", no)]]
    reading = read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [example.messages for example in reading.examples] == [chat("Q", "Right")]
    assert [place.number for place, _ in reading.unwanted] == [2]


def test_an_odd_label_does_not_let_the_wrong_answers_in(tmp_path):
    rows = [("Q", "A", "correct"), ("Q", "B", "wrong"), ("Q", "C", "unsure")]
    reading = read(write_csv(tmp_path / "a.csv", rows, ("q", "a", "label")))
    assert [example.messages for example in reading.examples] == [chat("Q", "A"), chat("Q", "C")]
    assert reading.unused == {"the column 'label'": 1}


def test_a_label_that_names_topics_is_no_mark(tmp_path):
    path = write_csv(tmp_path / "a.csv", [("Q", "A", n) for n in range(3)], ("q", "a", "label"))
    assert (len(read(path).examples), read(path).unused) == (3, {"the column 'label'": 3})
    path = write_csv(tmp_path / "b.csv", [("Q", "A", n) for n in range(2)], ("q", "a", "label"))
    assert len(read(path, ignore="label").examples) == 2


@pytest.mark.parametrize(
    ("row", "keys", "reason"),
    [
        ({"messages": retry(weight=0.5)}, {}, "only 0 or 1"),
        ({"messages": retry(), "weight": 2}, {}, "only 0 or 1"),
        ({"messages": retry(), "loss_mask": [0, 1, 1]}, {}, "3 values for 4 messages"),
        ({"messages": retry(train_detail=[{"train": False}])}, {}, "train_detail"),
        ({"messages": retry(weight=0)}, {"loss_on": "all"}, "needs loss_on: answers"),
        ({"messages": [user("Q", train=True), answer("A")]}, {}, "that is loss_on: all"),
        ({"messages": retry(), "images": ["cat.png"]}, {}, "more than text"),
        ({"messages": retry(), "tools": "weather"}, {}, "not a list of schemas"),
        ({"messages": retry(tool_calls=[{"name": "f", "arguments": "{"}])}, {}, "no object"),
        ({"q": "Q", "a": "A", "history": "Two falls."}, {}, "name it as the context"),
        ({"messages": retry(), "chat_template_kwargs": {"messages": []}}, {}, "cannot set"),
    ],
)
def test_what_cannot_be_followed_is_refused(rows_of, row, keys, reason):
    with pytest.raises(InputError, match=reason):
        rows_of(row, **keys)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, chat("Q", "A", "R", "B")),
        ({"query": "R", "response": "B", "history": chat("Q", "A")}, chat("Q", "A", "R", "B")),
        ({"instruction": "Q", "output": "A", "history": "[]"}, chat("Q", "A")),
        ({"prompt": "Q", "input": "I", "output": "A"}, chat("Q\n\nI", "A")),
        ({"prompt": "Q", "input": "I", "completion": "A"}, chat("Q\n\nI", "A")),
        ({"instruction": "I", "question": "Q", "answer": "A"}, chat("I\n\nQ", "A")),
        ({"instruction": "I", "query": "Q", "answer": "A"}, chat("I\n\nQ", "A")),
        ({"prompt": "Q", "completion": [answer("A")]}, chat("Q", "A")),
        ({"messages": chat("Q", "A", "R"), "response": "B"}, chat("Q", "A", "R", "B")),
        ({"messages": None, "question": "Q", "answer": "A"}, chat("Q", "A")),
        ({"question": "Q", "answer": [{"role": "chef"}]}, chat("Q", '[{"role": "chef"}]')),
    ],
)
def test_known_columns_are_used(tmp_path, row, expected):
    reading = read(write_jsonl(tmp_path / "a.jsonl", [row]))
    assert ([example.messages for example in reading.examples], reading.unused) == ([expected], {})


def test_a_key_that_the_template_prints_is_used(rows_of, capsys):
    tokenizer = chat_tokenizer(LLAMA_STYLE.replace("turn.role", "turn.get('name', turn.role)"))
    (row,) = rows_of({"messages": [user("Q", name="Ann"), answer("A")]}, tokenizer=tokenizer)
    assert ("Ann" in tokenizer.decode(row.tokens), capsys.readouterr().err) == (True, "")


def test_all_else_is_named(rows_of, capsys):
    messages = [user("Q", name="Ann"), answer("A"), user("Bye")]
    row = {"messages": messages, "topic": "x", "id": 7, "blank": "", "system": "S"}
    rows_of(row | {"chat_template_kwargs": {"style": 1}}, {"q": "R", "a": "B"}, ignore=["id"])
    named = capsys.readouterr().err.partition("not used: ")[2].replace(" (1 of 2 rows)", "")
    assert named.strip(".\n").split(", ") == [
        "the column 'topic'",
        "messages after the last answer",
        "the messages' key 'name'",
        "'style' in chat_template_kwargs",
    ]


@pytest.mark.external
def test_plain_completions_have_the_ids_and_labels_of_trl(rows_of, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    pairs = [("def add(a, b):\n", "    return a + b\n"), ("The sky is", " blue.<|endoftext|>")]
    values = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    model = questions.write_model(tmp_path / "model", LLAMA_STYLE)
    settings = SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[])
    trainer = SFTTrainer(str(model), settings, train_dataset=Dataset.from_list(values))
    rows = rows_of(*values, tokenizer=load_tokenizer(model))
    for row, features in zip(rows, trainer.train_dataset, strict=True):
        batch = trainer.data_collator([features])
        assert ids(row) == batch["input_ids"][0].tolist()
        assert row.targets.tolist() == batch["labels"][0, 1:].tolist()


def test_a_plain_completion_keeps_its_spaces_unless_it_is_named_an_answer(rows_of):
    values = {"prompt": "The sky is", "completion": " blue.\n"}
    (row,) = rows_of(values)
    assert TOKENIZER.decode(ids(row)) == "<|begin_of_text|>The sky is blue.\n<|endoftext|>"
    assert trained([row]) == [" blue.\n<|endoftext|>"]
    assert trained(rows_of(values, question="prompt", answer="completion")) == [f"blue.{END}"]


def test_the_default_of_trl_trains_whole_chats_and_only_completions(rows_of):
    values = [{"messages": chat("Q", "A")}, {"prompt": chat("Q"), "completion": [answer("A")]}]
    of_chat, of_completion = rows_of(*values, loss_on="completions")
    assert np.all(of_chat.targets != IGNORED)
    assert trained([of_completion]) == [f"A{END}"]


def test_the_cache_follows_all_that_a_row_says(rows_of):
    def calling(**arguments):
        return {"messages": [user("Q"), answer("", tool_calls=[call("f", "1", **arguments)])]}

    plain = {"messages": retry()}
    variants = [plain, plain | {"tools": TOOLS}, {"messages": retry(weight=0)}]
    variants += [plain | {"chat_template_kwargs": {"enable_thinking": False}}]
    variants += [{"messages": retry(thinking="Hm")}, calling(a=1, b=2), calling(b=2, a=1)]
    first, again = ([str(rows_of(row)) for row in variants] for _ in range(2))
    assert (len(set(first)), again) == (len(variants), first)


ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + LLAMA_STYLE
)


def test_rows_that_the_template_rejects_are_listed_and_too_many_are_refused(tmp_path, cli):
    model = questions.write_model(tmp_path / "model", ALTERNATING)

    def finetune(rejected, *flags):
        rows = [{"messages": [user("Hi")] * (n < rejected) + chat(f"{n}?", "A")} for n in range(40)]
        path = write_jsonl(tmp_path / f"{rejected}.jsonl", rows)
        out = tmp_path / f"run{rejected}"
        return cli("finetune", model, path, *QUICK, "logging.samples=0", *flags, "--out", out)

    few = finetune(1)
    assert (few.code, "1 row is left out" in few.err, "must alternate" in few.err) == (
        0,
        True,
        True,
    )
    found = cli("inspect", tmp_path / "1.jsonl", "--model", model, "--json").json
    assert (found["count"], [finding["rows"] for finding in found["empty"]]) == (39, [[1]])
    many = finetune(12)
    assert (many.code, "12 of 40 rows" in many.err) == (2, True)
    assert not (tmp_path / "run12").exists()
    assert finetune(12, "data.max_left_out=0.5").code == 0


def test_another_template_is_trained_with_and_kept(tmp_path, cli):
    from transformers import AutoTokenizer

    model = questions.write_model(tmp_path / "model", LLAMA_STYLE)
    (template := tmp_path / "tools.jinja").write_text(TOOL_STYLE)
    rows = [{"messages": [user(f"{n}?"), TOOL_CHAT[1]], "tools": TOOLS} for n in range(10)]
    path, out = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "run"
    refused = cli("finetune", model, path, *QUICK, "--out", out)
    assert (refused.code, "`chat_template`" in refused.err) == (2, True)

    flags = ["--chat-template", template]
    shown = cli("inspect", path, "--model", model, *flags, "--show", 1, "--json").json
    assert shown["trained"] == [[CALL_TEXT + END]]
    assert cli("finetune", model, path, *QUICK, *flags, "--out", out).code == 0
    assert AutoTokenizer.from_pretrained(out / "model").chat_template == TOOL_STYLE
    assert json.loads((out / "held_out.jsonl").read_text()) in rows
    scored = cli("eval", out, "--task", f"loss={out}/held_out.jsonl", "--json").json["loss"]
    assert scored["loss"] == pytest.approx(
        json.loads((out / "result.json").read_text())["val_loss"], rel=0.02
    )


def test_plain_completions_are_held_out_and_answered_as_such(tmp_path, cli):
    model, out = questions.write_model(tmp_path / "model"), tmp_path / "run"
    rows = [{"prompt": f"{n} +", "completion": " 1"} for n in range(10)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert cli("finetune", model, path, *QUICK, "--out", out).code == 0
    assert json.loads((out / "held_out.jsonl").read_text()) in rows
    assert load_tokenizer(out / "model").chat_template is None


TAGGING = TOOL_STYLE.replace(
    "turn.content or ''",
    "'<tool_response>' + turn.content + '</tool_response>' if turn.role == 'tool' "
    "else turn.content or ''",
)


def with_results(*texts):
    return [*TOOL_CHAT[:2], *(result(text, CALL) for text in texts), answer("No.")]


@pytest.mark.parametrize("results", [["12C"], ["12C", "Dry"]])
def test_tagged_results_get_their_tags_once(rows_of, theirs, results):
    tagged = with_results("\n".join(f"<tool_response>\n{r}\n</tool_response>" for r in results))
    rows = rows_of({"messages": tagged}, tokenizer=chat_tokenizer(TAGGING))
    assert list(map(ids, rows)) == [whole(theirs, with_results(*results), chat_template=TAGGING)]
    assert trained(rows) == [f"{CALL_TEXT}{END}No.{END}"]
    assert list(map(ids, rows_of({"messages": tagged}))) == [whole(theirs, tagged)]


def test_a_result_that_is_partly_in_tags_is_refused(rows_of):
    messages = with_results("<tool_response>12C</tool_response> Dry")
    with pytest.raises(InputError, match="only partly inside"):
        rows_of({"messages": messages}, tokenizer=chat_tokenizer(TAGGING))


@pytest.mark.parametrize("completion", [" blue.", [answer(" blue.")]])
def test_a_prefill_does_not_become_a_turn_of_its_own(rows_of, completion):
    with pytest.raises(InputError, match="ends in the start of the answer"):
        rows_of({"prompt": chat("The sky?", "It is"), "completion": completion})


ANALYSIS = answer("Add.", channel="analysis")


def test_the_analysis_channel_is_the_reasoning_of_the_next_answer(rows_of, theirs):
    rows = rows_of({"messages": [user("1+1?"), ANALYSIS, answer("2", channel="final")]})
    meant = [user("1+1?"), answer("2", reasoning_content="Add.")]
    assert list(map(ids, rows)) == [whole(theirs, meant)]
    calling = [user("Warm?"), ANALYSIS | {"tool_calls": [CALL]}]
    assert trained(rows_of({"messages": calling})) == [f"<think>Add.</think>{CALL_TEXT}{END}"]


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ([], "no answer follows"),
        (chat("Well?", "2"), "no answer follows"),
        ([answer("2", weight=0)], "only one of"),
        ([answer("2", thinking="Count.")], "other reasoning"),
        ([answer("{}", channel="commentary", recipient="functions.add")], "recipient"),
    ],
)
def test_channels_that_make_no_whole_answer_are_refused(rows_of, rest, reason):
    with pytest.raises(InputError, match=reason):
        rows_of({"messages": [user("1+1?"), ANALYSIS, *rest]})

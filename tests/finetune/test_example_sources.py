import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.questions import LLAMA_STYLE, QWEN_STYLE, chat, chat_tokenizer, sums, write_csv
from treadle.data.corpus import open_corpus
from treadle.data.examples.source import open_examples
from treadle.data.examples.split import held_out_questions
from treadle.data.rows import IGNORED
from treadle.errors import InputError
from treadle.recipe.data import Data
from treadle.recipe.schema import Recipe

TOKENIZER = chat_tokenizer(None)
PROMPT = "<|begin_of_text|>### User:\nQ\n\n### Assistant:\n"
PROMPT_TOKENS = len(TOKENIZER.encode_with_specials(PROMPT))
FLAWED = [
    ("Capital of France?", "Paris"),
    ("Two\nlines?", ""),
    ("capital of  france", "Paris"),
    ("Colour?", "Red"),
    ("Colour?", "\x1b[2JBlue"),
    ("Long?", "very " * 50),
]


def split(sources, tokenizer=TOKENIZER, **keys):
    data = Data(sources=sources, **keys)
    return open_examples(data.sources, data, tokenizer)


def trained(row):
    return TOKENIZER.decode(row.targets[row.targets != IGNORED])


def test_a_row_predicts_the_answer_and_its_end_or_everything(tmp_path):
    path = str(write_csv(tmp_path / "qa.csv", [("Q", "Yes")]))
    splits = split({"answers": path, "all": {"path": path, "loss_on": "all"}})
    answers, everything = (splits[name].train.row(0) for name in ("answers", "all"))
    assert TOKENIZER.decode(answers.tokens) == PROMPT + "Yes"
    assert trained(answers) == "Yes<|endoftext|>"
    assert np.array_equal(everything.targets[:-1], everything.tokens[1:])


def test_an_overlong_answer_is_cut_without_a_false_end(tmp_path, capsys):
    rows = [("Q", "abc"), ("Q", "abcdef"), ("Q" * 50, "a")]
    path = str(write_csv(tmp_path / "qa.csv", rows))
    keys = {"seq_len": PROMPT_TOKENS + 3, "validation_fraction": 0, "max_left_out": 1}
    source = split({"qa": path}, **keys)["qa"].train
    assert [trained(source.row(i)) for i in range(len(source))] == ["abc<|endoftext|>", "abcd"]
    warnings = capsys.readouterr().err.splitlines()
    assert ["cut short" in warnings[0], "row 3" in warnings[0], "row 4" in warnings[1]] == [
        True
    ] * 3
    with pytest.raises(InputError, match=r"no answer begins within data\.seq_len"):
        split({"qa": path}, seq_len=4)


def test_a_source_with_many_answers_cut_short_is_refused(tmp_path):
    def rows(cut):
        pairs = [("Q", "abcdef" if number < cut else "a") for number in range(50)]
        path = str(write_csv(tmp_path / f"{cut}.csv", pairs))
        return len(
            split({"qa": path}, seq_len=PROMPT_TOKENS + 3, validation_fraction=0)["qa"].train
        )

    assert rows(cut=10) == 50
    with pytest.raises(InputError, match=f"11 of 50 rows .* all fit in {PROMPT_TOKENS + 6}"):
        rows(cut=11)


def test_no_source_trains_on_a_question_that_any_holds_out(tmp_path):
    pairs = sums(60)
    reworded = [(f" {question.upper()} ", "other") for question, _ in pairs[:30]]
    first = write_csv(tmp_path / "first.csv", pairs + reworded)
    second = write_csv(tmp_path / "second.csv", pairs[20:])
    splits = split({"a": str(first), "b": str(second)}, validation_fraction=0.2).values()

    def asked(sources):
        return {i.example.messages[0]["content"].lower() for s in sources for i in s.items}

    assert asked(s.train for s in splits).isdisjoint(asked(s.validation for s in splits))
    assert [len(s.train) + len(s.validation) for s in splits] == [90, 40]


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        ("İhbar süresi", "İHBAR SÜRESİ"),
        ("Kıdem tazminatı", "KIDEM TAZMİNATI"),
        ("Ποια είναι η προθεσμία", "ΠΟΙΑ ΕΙΝΑΙ Η ΠΡΟΘΕΣΜΙΑ"),
        ("Größe", "GRÖSSE"),
    ],
)
def test_a_question_in_capitals_is_held_out_with_its_twin(tmp_path, lower, upper):
    rows = [(f"{words} {n}?", str(n)) for n in range(20) for words in (lower, upper)]
    sides = split({"qa": str(write_csv(tmp_path / "qa.csv", rows))}, validation_fraction=0.3)["qa"]
    training, held_out = (
        {item.example.messages[1]["content"] for item in side.items}
        for side in (sides.train, sides.validation)
    )
    assert (len(training), len(held_out)) == (14, 6)


def test_questions_without_twins_are_split_as_stored_runs_split_them():
    questions = [f"Kıdem {n}?" for n in range(20)]
    assert held_out_questions(questions, 0.15) == {"kidem 10", "kidem 9", "kidem 1"}


@pytest.mark.parametrize("role", ["validation", "test"])
def test_no_prompt_of_a_held_out_file_is_trained(tmp_path, capsys, role):
    header = ("context", "question", "answer")
    path = write_csv(tmp_path / "qa.csv", [("A", "Who?", "1"), ("B", "Who?", "2")], header)
    held_out = write_csv(tmp_path / "other.csv", [("a", "WHO", "One")], header)
    data = {"sources": {"qa": str(path)}, role: str(held_out)}
    data |= {"validation_fraction": 0} if role == "test" else {}

    def answers(edition):
        values = {"defaults": edition, "model": {"width": 32, "layers": 1}, "data": data}
        source = open_corpus(Recipe.from_dict(values), TOKENIZER).sources["qa"]
        return [example.messages[-1]["content"] for example in source.examples()]

    assert answers(2) == ["2"]
    assert "a question that is also trained on" in capsys.readouterr().err
    assert answers(1) == ["1", "2"]


def test_one_request_with_many_contexts_is_still_split(tmp_path):
    rows = [("Summarize", f"Text {n}", "Short") for n in range(20)]
    path = write_csv(tmp_path / "qa.csv", rows, header=("question", "context", "answer"))
    assert len(split({"qa": str(path)})["qa"].validation) == 2


@given(st.lists(st.sampled_from("abcdefgh"), min_size=1), st.floats(0.01, 0.99))
def test_the_split_ignores_row_order_and_leaves_both_sides_some(questions, fraction):
    held_out = held_out_questions(questions, fraction)
    assert held_out == held_out_questions(
        random.Random(0).sample(questions, len(questions)), fraction
    )
    assert held_out < set(questions)
    assert bool(held_out) == (len(set(questions)) > 1)


def test_the_cache_changes_no_row_and_follows_the_template(tmp_path):
    path = str(write_csv(tmp_path / "qa.csv", sums(10)))

    def fingerprint(template):
        source = split({"qa": path}, chat_tokenizer(template), cache_dir=tmp_path / "cache")
        return source["qa"].train.fingerprint

    first = fingerprint(LLAMA_STYLE)
    assert fingerprint(LLAMA_STYLE) == first
    (cached,) = (tmp_path / "cache").rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:100])
    assert fingerprint(LLAMA_STYLE) == first != fingerprint(QWEN_STYLE)


def test_inspect_needs_no_model(tmp_path, cli):
    result = cli("inspect", write_csv(tmp_path / "qa.csv", FLAWED), "--show", 1, "--json").json
    assert (result["count"], result["samples"]) == (5, [chat(*FLAWED[0])])
    rows = [result[kind][0]["rows"] for kind in ("empty", "duplicate", "conflicting")]
    assert rows == [[3], [2, 4], [5, 6]]


def test_inspect_highlights_trained_tokens_and_finds_overlong_rows(tmp_path, cli):
    chat_tokenizer(QWEN_STYLE).save(tmp_path / "model")
    path = write_csv(tmp_path / "qa.csv", FLAWED)
    shown = cli("inspect", path, "--model", tmp_path / "model", "--seq-len", 128, "--show", 9).out
    assert "assistant\n[[<think>\n\n</think>\n\nParis<|im_end|>]]" in shown
    assert "Overlong: 1\n  row 7:" in shown
    assert "Conflicting: 1\n  rows 5, 6: different answers to 'Colour?'" in shown
    assert "\x1b" not in shown

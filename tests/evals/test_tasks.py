import pytest

from support.evals import hellaswag_rows, write_rows
from support.paths import reference
from treadle.errors import InputError
from treadle.evals import hub_rows
from treadle.evals.examples import MultipleChoice
from treadle.evals.tasks import open_task, task_labels
from treadle.recipe.housekeeping import Task


def opened(path, name="mine", **options):
    return open_task(Task(name=name, path=path, **options))


def from_text(tmp_path, file, text):
    (tmp_path / file).write_text(text)
    return opened(tmp_path / file).examples


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("a.jsonl", '{"question": "Sky?", "choices": ["red", "blue"], "answer": 1}'),
        ("a.jsonl", '{"question": "Sky?", "options": ["red", "blue"], "label": "B"}'),
        ("a.json", '[{"query": "Sky?", "choices": ["red", "blue"], "gold": "blue"}]'),
        ("a.jsonl", '{"goal": "Sky?", "sol1": "red", "sol2": "blue", "label": "2"}'),
        (
            "arc.jsonl",
            '{"question": "Sky?", "answerKey": "2", '
            '"choices": {"text": ["red", "blue"], "label": ["1", "2"]}}',
        ),
        ("a.csv", "Question,A,B,C,Answer\nSky?,red,blue,,b\n"),
        (
            "a.csv",
            "\ufeffMy quiz;;;\r\nquestion;Option A;Option B;Correct\r\nSky?;red;blue;(B)\r\n",
        ),
        ("a.csv", "question,choices,answer\nSky?,\"['red', 'blue']\",Blue\n"),
        ("a.tsv", "question\tchoice 1\tchoice 2\tanswer\nSky?\tred\tblue\t2.0\n"),
    ],
)
def test_multiple_choice_reads_alike_however_it_is_spelled(tmp_path, file, text):
    assert from_text(tmp_path, file, text) == [
        MultipleChoice("Question: Sky?\nAnswer:", ("red", "blue"), 1)
    ]


@pytest.mark.parametrize(
    ("file", "text", "golds"),
    [
        ("a.csv", "question,A,B,answer\nx,p,q,1\ny,p,q,0\n", [1, 0]),
        ("a.csv", "question,A,B,answer\nx,p,q,1\ny,p,q,2\n", [0, 1]),
        ("a.csv", "question,A,B,answer\n1+1,2,1,2\n3+4,1,7,7\n", [0, 1]),
        ("a.jsonl", '{"question": "x", "choices": ["1", "2", "0"], "answer": 1}', [1]),
        ("a.jsonl", '{"question": "x", "choices": ["1", "2", "0"], "answer": "1"}', [0]),
        ("a.jsonl", '{"goal": "x", "sol1": "p", "sol2": "q", "label": 1}\n'
         '{"goal": "y", "sol1": "p", "sol2": "q", "label": 0}', [1, 0]),
    ],
)  # fmt: skip
def test_the_whole_file_decides_what_a_number_means(tmp_path, file, text, golds):
    assert [example.gold for example in from_text(tmp_path, file, text)] == golds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,A,B,C,answer\nx,p,q,r,1\ny,p,q,r,2\n", "from 0 or from 1"),
        ("question,A,B,answer\nx,p,q,A\ny,p,q,E\n", "row 3: 'answer' is 'E'"),
        ("question,A,B,answer\nx,p,,A\n", "row 2 has fewer than two choices"),
        ("question,A,B,answer\n,p,q,A\n", "row 2: 'question' is empty"),
        ("title,text\nx,y\n", "loss=FILE"),
        ("question,answer\n", "no example"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused_by_row(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, "a.csv", text)


def test_a_question_without_an_answer_is_named_and_skipped(tmp_path, capsys):
    assert len(from_text(tmp_path, "a.csv", "question,answer\nx,y\nz,\n")) == 1
    assert "a.csv, row 3" in capsys.readouterr().err


def test_questions_keep_their_aliases_and_their_text(tmp_path):
    rows = [{"question": "Agent?", "answer": "007"}, {"question": "Moon?", "answer": ["a", "b"]}]
    examples = opened(write_rows(tmp_path / "q.jsonl", rows)).examples
    assert [example.answers for example in examples] == [("007",), ("a", "b")]
    assert examples[0].prompt == "Question: Agent?\nAnswer:"


def test_nq_has_the_published_prompt(tmp_path):
    rows = [{"question": "who", "answer": ["me", "I"]}, {"question": "when", "answer": ["now"]}]
    task = opened(write_rows(tmp_path / "nq.jsonl", rows), "nq")
    assert task.prompt(1) == "Answer these questions:\n\nQ: who?\nA: me\nQ: when?\nA:"


def test_simpleqa_keeps_the_rows_that_cite_english_wikipedia(tmp_path):
    (tmp_path / "a.csv").write_text(
        "metadata,problem,answer\n"
        "{'urls': ['https://en.wikipedia.org/wiki/X']},Who?,Me\n"
        "{'urls': ['https://de.wikipedia.org/wiki/X']},Wer?,Ich\n"
    )
    assert [e.prompt for e in opened(tmp_path / "a.csv", "simpleqa_wiki").examples] == [
        "Q: Who?\nA:"
    ]


@pytest.mark.parametrize(
    ("name", "file"),
    [("hellaswag", "hellaswag"), ("nq", "nq_open"), ("simpleqa_wiki_nll", "simpleqa_wiki")],
)
def test_the_published_rows_are_all_read(name, file):
    assert len(opened(reference(f"data/evals/{file}.jsonl"), name).examples) == 500


def test_shots_never_show_the_answer_or_the_other_half_and_ignore_the_limit(tmp_path):
    path = write_rows(tmp_path / "q.jsonl", ({"question": n, "answer": n} for n in range(20)))
    first, second = (opened(path, half=half, shots=9) for half in ("first", "second"))
    assert sorted([*first.numbers, *second.numbers]) == list(range(20))
    for number in second.numbers:
        shown = {int(example.answer) for example in second.solved_before(number)}
        assert shown == set(second.numbers) - {number}
    assert opened(path, shots=3, limit=2).prompt(1) == opened(path, shots=3).prompt(1)
    with pytest.raises(InputError, match="at most 19"):
        opened(path, shots=20)


def test_tasks_of_one_name_are_told_apart():
    tasks = [Task.model_validate(text) for text in ("loss=a/web.txt", "loss=code.jsonl", "nq")]
    assert task_labels(tasks) == ["loss:web", "loss:code", "nq"]
    with pytest.raises(InputError, match="'loss:web' is taken"):
        task_labels([*tasks, Task(name="loss", path="b/web.txt")])


def test_a_hub_benchmark_is_recorded_by_commit_and_then_needs_no_network(monkeypatch, tmp_path):
    def offline(_):
        raise InputError("no network")

    asked = []
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path))
    monkeypatch.setattr(hub_rows, "pin", lambda spec: spec.model_copy(update={"revision": "c0"}))
    monkeypatch.setattr(
        hub_rows, "read_hub_records", lambda s: asked.append(s) or hellaswag_rows(3)
    )
    online = open_task(Task(name="hellaswag"))
    monkeypatch.setattr(hub_rows, "pin", offline)
    assert open_task(Task(name="hellaswag")) == online
    assert [(s.hub, s.split, s.revision) for s in asked] == [
        ("Rowan/hellaswag", "validation", "c0")
    ]
    assert online.revision == "c0"
    with pytest.raises(InputError, match="no network"):
        open_task(Task(name="nq"))


def test_choices_read_alike_from_a_mac_or_a_web_page(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text("question,A,B,answer\nA\xa0drink?,the\u0301,bois,th\xe9\n", "utf-8")
    (example,) = open_task(Task(name="quiz", path=str(path))).examples
    assert (example.prompt, example.answer) == ("Question: A drink?\nAnswer:", "th\xe9")

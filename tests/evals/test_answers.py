"""What counts as a right answer."""

import pytest

from support.evals import read_rows, write_random_model, write_rows
from support.paths import reference
from support.questions import write_csv
from treadle import Recipe
from treadle.evals.answers import judge_as_squad, judge_final_answer, judge_gsm8k
from treadle.evals.evaluate import evaluate
from treadle.inference.loading import load
from treadle.text.tokenizer import load_tokenizer

WORKED = "30 + 5 = <<30+5=35>>35\n#### 35"
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def chat_model(folder, opening=""):
    template = TURNS + "{% if add_generation_prompt %}assistant: " + opening + "{% endif %}"
    tokenizer = load_tokenizer("bytes").with_chat_template(template)
    return load(write_random_model(folder / "model", 2048, tokenizer), "cpu", "fp32")


def score(model, folder, answers, name="mine", **options):
    path = write_csv(folder / "quiz.csv", [(f"Sum {n}?", a) for n, a in enumerate(answers)])
    return evaluate(model, f"{name}={path}", **options)[name]


@pytest.mark.parametrize("judge", [judge_as_squad, judge_final_answer])
@pytest.mark.parametrize(
    ("written", "answers", "match", "f1"),
    [
        (" The Beatles.", ["beatles"], 1, 1),
        ("December 1972", ["14 December 1972 UTC", "December 1972"], 1, 1),
        ("in 1972", ["December 1972"], 0, 0.5),
        ("“Straße”", ["STRASSE"], 1, 1),
        ("the U.S.", ["US"], 1, 1),
        ("", ["A"], 0, 0),
        ("the", ["A"], 0, 0),
        ("a", ["A"], 1, 1),
        ("", ["%"], 0, 0),
    ],
)
def test_case_punctuation_and_articles_do_not_count(judge, written, answers, match, f1):
    judged = judge(written, answers)
    assert (judged["exact_match"], judged["f1"]) == (match, f1)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *(("35", other) for other in ("3.5", "-35", "−35", "3/5", "35%", "3,5", "3:5", "3-5")),
        *(("35", other) for other in (".35", "3⁵", "350", "035", "35.5", "A35", "-$35")),
        ("1.000", "1"),
        ("3½", "31/2"),
        ("v3.10", "v3.1"),
        ("x+1", "x-1"),
        ("C++", "C#"),
        ("<5", ">5"),
        ("30 + 5 = 36\n#### 36", WORKED),
        ("#### Steps\nRestart it.", "#### Steps\nReturn it."),
    ],
)
def test_different_answers_do_not_match(one, other):
    assert judge_final_answer(one, [other])["exact_match"] == 0
    assert judge_final_answer(other, [one])["exact_match"] == 0


@pytest.mark.parametrize("right", ["$5", "5$", "$ 5.00"])
def test_an_amount_in_another_currency_is_wrong(right):
    for reply in ("€5", "It costs 5 €.", "£ 5 or so", "¥5, not $6"):
        assert set(judge_final_answer(reply, [right]).values()) == {0}
    for reply in ("It costs $5.", "It costs 5.", "€5 or $5", "€4 $5"):
        assert judge_final_answer(reply, [right])["contains"] == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("-35 €", "-€35"),
        *(("35", other) for other in ("35.", "35.0", "**35**", "$35", "€35", "- 35", WORKED)),
        ("35", "<think>\n\n</think>\n\n35"),
        ("35", "It is 30 + 5, so the answer is 35."),
        ("35", "30 + 5\n\n**Final answer:** 35"),
        ("35", "Add them.\n<answer>\n35\n</answer>"),
        ("3/5", r"So $x = \boxed{\frac{3}{5}}$."),
        ("1,234.50", "1234.5"),
        (".5", "0.5"),
        ("−35 %", "-35%"),
        ("35kg", "35 kg"),
        ("İHBAR SÜRESİ", "ihbar süresi"),
        ("IŞIK", "ışık"),
    ],
)
def test_spellings_of_one_answer_match(one, other):
    assert judge_final_answer(one, [other]) == {"exact_match": 1, "contains": 1, "f1": 1}
    assert judge_final_answer(other, [one])["exact_match"] == 1


@pytest.mark.parametrize(
    ("reply", "answer", "contains"),
    [
        ("The capital is Paris, on the Seine.", "Paris", 1),
        ("You have 14 days to return it.", "14 days", 1),
        ("She has 35 apples.", WORKED, 1),
        ("首都是北京。", "北京", 1),
        ("A comparison of cities", "Paris", 0),
        ("It is 135, -35, 35% or 3.35.", "35", 0),
        ("14 working days", "14 days", 0),
        ("It is a cat.", "A", 0),
        ("The grade is A.", "A", 1),
        ("Vitamin A helps the eyes.", "vitamin A", 1),
        ("Vitamin C is a vitamin.", "vitamin A", 0),
    ],
)
def test_a_sentence_contains_an_answer_as_whole_words(reply, answer, contains):
    judged = judge_final_answer(reply, [answer])
    assert (judged["exact_match"], judged["contains"]) == (0, contains)


def test_a_reply_that_goes_round_in_circles_is_judged():
    assert judge_final_answer("Answer: " * 1500 + "35", ["35"])["exact_match"] == 1


def test_35_is_not_any_number_with_its_digits_except_by_published_rules(loaded, tmp_path, replying):
    replying("35")
    answers = ["3.5", "-35", "3/5", "35%"]
    scores = score(loaded, tmp_path, answers)
    assert [scores[key] for key in ("count", "exact_match", "contains", "f1")] == [4, 0, 0, 0]
    assert score(loaded, tmp_path, answers, "nq", shots=0)["exact_match"] == 1


def test_a_stored_run_keeps_its_rules(loaded, tmp_path, replying):
    replying("35")
    task = f"gsm8k={write_csv(tmp_path / 'quiz.csv', [('Sum?', '3.5')])}"
    values = {"model": {"width": 64, "layers": 1}, "data": {"sources": {"text": "/text"}}}
    for edition, expected in ((1, 1), (2, 0)):
        recipe = Recipe.from_dict(values | {"defaults": edition, "eval": {"tasks": [task]}})
        assert evaluate(loaded, recipe.eval.tasks)["gsm8k"]["exact_match"] == expected


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("thought", ["", "Is it 36?\n" * 60])
def test_the_answer_after_the_reasoning_is_scored(tmp_path, replying, chat, thought):
    replying(f"<think>\n{thought}\n</think>\n\n35")
    out = tmp_path / "out.jsonl"
    score(chat_model(tmp_path), tmp_path, ["35", "36"], chat=chat, per_example=out)
    rows = [(row["answer"], row["exact_match"], row["contains"]) for row in read_rows(out)]
    assert rows == [("35", 1, 1), ("35", 0, 0)]


def test_a_long_reference_can_be_matched(tmp_path, replying):
    replying(answer := " ".join(map(str, range(200))))
    assert score(chat_model(tmp_path), tmp_path, [answer])["exact_match"] == 1


def test_reasoning_that_never_ends_is_no_answer(tmp_path, replying, capsys):
    model = chat_model(tmp_path, "<think>\n")
    replying("Perhaps 35. Let me check.</think>35")
    assert score(model, tmp_path, [WORKED])["exact_match"] == 1
    assert score(model, tmp_path, [WORKED], max_tokens=20)["contains"] == 0
    assert "1 replies ended within their reasoning" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reply", "flexible", "strict"),
    [
        ("1000 + 35 = 1035\n#### 1,035", 1, 1),
        ("#### 1035\nThat took 2 steps.", 1, 1),
        ("She makes $1,035.00.", 1, 0),
        (r"\boxed{1{,}035} in 2 days", 1, 0),
        ("#### -1035", 0, 0),
        ("1035 + 1 = 1036", 0, 0),
        ("No idea.", 0, 0),
    ],
)
def test_gsm8k_compares_the_final_number(reply, flexible, strict):
    judged = judge_gsm8k(reply, ["Add them.\n#### 1035"])
    assert (judged["exact_match"], judged["exact_match_strict"]) == (flexible, strict)


def test_each_published_gsm8k_solution_is_right_for_its_own_number_alone():
    solutions = [row["answer"] for row in read_rows(reference("data/gsm8k/train.jsonl"))]
    numbers = [int(solution.split("####")[1].replace(",", "")) for solution in solutions]
    for solution, number in zip(solutions, numbers, strict=True):
        for judge in (judge_gsm8k, judge_final_answer):
            assert set(judge(f"#### {number}", [solution]).values()) == {1}
            assert set(judge(f"#### {number + 1}", [solution]).values()) == {0}


def test_gsm8k_shows_worked_answers_and_stops_at_the_next_question(loaded, tmp_path, replying):
    replying(f" {WORKED}\n\nQuestion: More?\nAnswer: 7\n#### 7")
    rows = [{"question": "Sum?", "answer": WORKED}, {"question": "Few?", "answer": "3+4\n#### 7"}]
    path, out = write_rows(tmp_path / "gsm.jsonl", rows), tmp_path / "out.jsonl"
    assert evaluate(loaded, f"gsm8k={path}", per_example=out)["gsm8k"]["exact_match"] == 0.5
    assert read_rows(out)[0]["prompt"] == (
        "Question: Few?\nAnswer: 3+4\n#### 7\n\nQuestion: Sum?\nAnswer:"
    )

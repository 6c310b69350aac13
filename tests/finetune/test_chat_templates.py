import re
from dataclasses import replace
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.questions import (
    CONTROL_TOKENS,
    LLAMA_STYLE,
    QWEN_STYLE,
    TOOL_STYLE,
    answer,
    call,
    chat,
    chat_tokenizer,
    schema,
    user,
)
from support.tokenizer_folders import (
    CHATML,
    SIZE,
    declared,
    pieces,
    pieces_as_json,
    write_tokenizer,
)
from treadle.errors import InputError
from treadle.text.chat import chat_format, ensure_chat_template, prompt_ids, reply_stop_ids
from treadle.text.chat_sandbox import ChatTemplate
from treadle.text.messages import ChatRefused
from treadle.text.tokenizer import load_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = chat("Say yes", "yes", " Où?\n", "\nLà 🙂 ", "Say yes", "yes")
WITH_SYSTEM = [{"role": "system", "content": "Be brief."}, *TURNS]
NO_THOUGHT = "<think>\n\n</think>\n\n"
TOKENIZERS = {
    "llama": chat_tokenizer(LLAMA_STYLE),
    "qwen": chat_tokenizer(QWEN_STYLE),
    "default": ensure_chat_template(chat_tokenizer(None)),
}


def in_transformers(tokenizer, folder):
    from transformers import AutoTokenizer

    tokenizer.save(folder)
    return AutoTokenizer.from_pretrained(folder)


def assert_same_ids(ours, theirs):
    def expected(messages, **options):
        return theirs.apply_chat_template(
            messages, return_dict=False, date_string="26 Jul 2024", **options
        )

    for messages in (TURNS[:2], TURNS, WITH_SYSTEM):
        assert chat_format(ours).encode(messages)[-1].ids.tolist() == expected(messages)
        asked = messages[:-1]
        assert prompt_ids(ours, asked) == expected(asked, add_generation_prompt=True)


def trained_text(tokenizer, messages):
    sequences = chat_format(tokenizer).encode(messages)
    return "".join(tokenizer.decode(s.ids[s.in_answer]) for s in sequences)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_equal_those_of_transformers(name, tmp_path):
    assert_same_ids(TOKENIZERS[name], in_transformers(TOKENIZERS[name], tmp_path))


@pytest.mark.external
def test_ids_equal_those_of_transformers_for_smollm2():
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(SMOL)
    assert_same_ids(tokenizer, AutoTokenizer.from_pretrained(SMOL))
    assert trained_text(tokenizer, chat("a", "b c", "d", "e")) == "b c<|im_end|>e<|im_end|>"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", "yes<|eot_id|>Là 🙂<|eot_id|>yes<|eot_id|>"),
        ("qwen", "".join(f"{NO_THOUGHT}{a}<|im_end|>" for a in ("yes", "\nLà 🙂 ", "yes"))),
        ("default", "yes<|endoftext|>Là 🙂<|endoftext|>yes<|endoftext|>"),
    ],
)
def test_the_loss_falls_on_each_answer_and_its_end(name, expected):
    tokenizer = TOKENIZERS[name]
    assert trained_text(tokenizer, WITH_SYSTEM) == expected
    assert expected.endswith(tokenizer.decode(reply_stop_ids(tokenizer)[:1]))


@pytest.mark.parametrize("name", ["llama", "default"])
def test_there_is_one_bos_and_the_prompt_is_what_training_saw(name):
    """Seen in other trainers: a prompt starts with two BOS tokens."""
    tokenizer = TOKENIZERS[name]
    (encoded,) = chat_format(tokenizer).encode(TURNS[:2])
    assert tokenizer.adds_bos
    assert encoded.ids.tolist().count(tokenizer.bos_id) == 1
    assert encoded.ids[: encoded.in_answer.argmax()].tolist() == prompt_ids(tokenizer, TURNS[:1])


def test_a_template_without_an_end_of_turn_still_teaches_one():
    tokenizer = chat_tokenizer("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    assert trained_text(tokenizer, chat("a", "b")) == "b<|endoftext|>"


@given(st.lists(st.sampled_from([*CONTROL_TOKENS, "<|", "<", "im_end|>", "é", "x"]), min_size=1))
def test_a_message_cannot_write_a_control_token(parts):
    tokenizer, text = TOKENIZERS["llama"], "".join(parts)

    def controls(content):
        ids = chat_format(tokenizer).encode(chat(content, content))[0].ids.tolist()
        ids += prompt_ids(tokenizer, chat(content))
        return [id_ for id_ in ids if id_ in tokenizer.special_tokens.values()]

    assert controls(text) == controls("x")
    assert trained_text(tokenizer, chat(text, text)) == f"{text}<|eot_id|>"


ASK = "{% if add_generation_prompt %}<A>{% endif %}"
STRIPS_REASONING = (
    "{% for m in messages %}{% if m.role == 'user' %}<U>{{ m.content }}{% elif m.role == "
    "'assistant' %}<A>{{ m.content.split('</think>')[-1] }}<|im_end|>{% endif %}{% endfor %}"
)
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<U>"
    "{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}<A>"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
THINKING = chat("Q", "<think>\nT\n</think>\n\nA", "R", "<think>\nU\n</think>\n\nB")


def marked(tokenizer, messages, **variables):
    """Each sequence, with what is trained in brackets."""
    return [
        "".join(
            ("[{}]" if is_trained else "{}").format(tokenizer.decode([id_ for id_, _ in run]))
            for is_trained, run in groupby(zip(s.ids, s.in_answer, strict=True), lambda t: t[1])
        ).replace("<|im_end|>", "$")
        for s in chat_format(tokenizer).encode(messages, variables)
    ]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (STRIPS_REASONING + ASK, chat("Q", "A", "R", "B"), ["<U>Q<A>[A$]<U>R<A>[B$]"]),
        (
            STRIPS_REASONING + ASK,
            THINKING,
            [
                "<U>Q<A>[<think>\nT\n</think>\n\nA$]",
                "<U>Q<A>\n\nA$<U>R<A>[<think>\nU\n</think>\n\nB$]",
            ],
        ),
        (
            STRIPS_REASONING + ASK.replace("<A>", "<A><think>"),
            [*THINKING[:3], answer("B")],
            ["<U>Q<A><think>[T\n</think>\n\nA$]", "<U>Q<A>\n\nA$<U>R<A><think>[\n</think>\n\nB$]"],
        ),
        (
            MOVES_SYSTEM,
            [{"role": "system", "content": "S"}, *chat("Q", "A", "R", "B")],
            ["<U>S Q<A>[A$]", "<U>Q<A>A$<U>S R<A>[B$]"],
        ),
        (STRIPS_REASONING + ASK, [answer("Hi"), *chat("Q", "A")], ["<A>[Hi$]<U>Q<A>[A$]"]),
    ],
    ids=["one sequence", "drops reasoning", "opens a thought", "moves the system", "greeting"],
)
def test_each_answer_is_whole_after_its_own_prompt(template, messages, expected):
    assert marked(chat_tokenizer(template), messages) == expected


@pytest.mark.parametrize(
    ("messages", "variables", "lost"),
    [
        ([{"role": "system", "content": "Q"}, *chat("Q", "A")], {}, "the system message"),
        ([*chat("Q", "A"), {"role": "tool", "content": "A"}, answer("B")], {}, "a tool's result"),
        (chat("Q", "A"), {"tools": [schema("Q", "Q")]}, "the tools' schemas"),
        ([user("Q"), answer("A", tool_calls=[call("f", "1", x="y")])], {}, "the tool call"),
    ],
)
def test_a_chat_that_the_template_prints_in_part_is_refused(messages, variables, lost):
    with pytest.raises(ChatRefused, match=f"does not print {lost}"):
        chat_format(chat_tokenizer(STRIPS_REASONING + ASK)).encode(messages, variables)


def test_a_turn_that_only_the_next_one_ends_learns_that_token():
    template = "{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else '<A>' }}"
    tokenizer = chat_tokenizer(template + "{{ m.content }}{% endfor %}" + ASK)
    tokenizer = replace(tokenizer, stop_ids=(tokenizer.special_tokens["<|im_end|>"],))
    assert marked(tokenizer, chat("Q", "A", "R", "B")) == ["$Q<A>[A$]R<A>[B<|endoftext|>]"]


def test_a_chat_with_tools_gets_the_template_for_them(tmp_path):
    tokenizer = replace(TOKENIZERS["llama"], named_templates={"tool_use": TOOL_STYLE})
    theirs, tools = in_transformers(tokenizer, tmp_path), [schema("f", "Does it")]
    (encoded,) = chat_format(tokenizer).encode(TURNS, {"tools": tools})
    assert encoded.ids.tolist() == theirs.apply_chat_template(TURNS, tools=tools)["input_ids"]


def test_answers_may_write_the_marks_of_thoughts_and_calls_and_questions_may_not():
    marks = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<cite>"]
    tokenizer = chat_tokenizer(TOOL_STYLE).with_tokens(marks, control=marks)
    (encoded,) = chat_format(tokenizer).encode(chat("".join(marks), "a".join(marks)))
    ids = [tokenizer.special_tokens[text] for text in marks]
    assert [id_ for id_ in encoded.ids[encoded.in_answer] if id_ in ids] == ids
    assert [id_ for id_ in encoded.ids[~encoded.in_answer] if id_ in ids] == ids[-1:]


@pytest.mark.parametrize("legacy", [False, True])
def test_no_space_is_gained_where_a_message_spells_a_control_token(tmp_path, legacy):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": CHATML}
    write_tokenizer(tmp_path, pieces, settings | declared(SIZE, "<|im_start|>", "<|im_end|>"))
    tokenizer = load_tokenizer(tmp_path)

    def spelled(text):
        (encoded,) = chat_format(tokenizer).encode(chat(f"Is {text} it?", f"{text} is"))
        return "".join(map(tokenizer.backend.id_to_token, encoded.ids.tolist()))

    as_bytes = re.compile("<0x(..)>")
    found, usual = (
        as_bytes.sub(lambda byte: chr(int(byte[1], 16)), spelled(text))
        for text in ("<|im_end|>", "<|iM_end|>")
    )
    assert found == usual.replace("M", "m")


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("flag", ["special", "lstrip", "rstrip", "normalized"])
def test_ids_equal_those_of_transformers_where_spaces_matter(tmp_path, legacy, flag):
    from transformers import AutoTokenizer

    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": CHATML}
    tokens = declared(SIZE, "<|im_start|>", "<|im_end|>", **{flag: True})
    write_tokenizer(tmp_path, pieces, settings | tokens)
    assert_same_ids(load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("write", [pieces, pieces_as_json])
def test_no_token_reaches_across_the_end_of_a_prompt(tmp_path, write):
    template = "{% for m in messages %}{{ 'he' if m.role == 'assistant' }}{{ m.content }}"
    template += "{% endfor %}{{ 'he' if add_generation_prompt else eos_token }}"
    write_tokenizer(tmp_path, write, {"eos_token": "</s>", "chat_template": template})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.backend.encode("?hed").tokens[-1] == "hed"
    (encoded,) = chat_format(tokenizer).encode(chat("?", "d"))
    assert encoded.ids[~encoded.in_answer].tolist() == prompt_ids(tokenizer, chat("?"))
    answered = map(tokenizer.backend.id_to_token, encoded.ids[encoded.in_answer].tolist())
    assert list(answered) == ["d", "</s>"]


def test_today_is_a_fixed_date():
    assert ChatTemplate("{{ strftime_now('%Y-%m-%d') }}").render([]) == "2024-07-26"


def doubling(start, step):
    loop = "{% for _ in range(60) %}" + step + "{% endfor %}"
    return "{% set n = namespace(v=" + start + ") %}" + loop + "{{ n.v }}"


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10000000000) }}",
        "{{ 'a'.ljust(10000000000) }}",
        "{{ '%10000000000d' % 1 }}",
        "{{ '{:>10000000000}'.format(1) }}",
        "{% set s = 'a' * 200000 %}{{ s.replace('a', s) }}",
        "{% set s = 'a' * 200000 %}{{ s | join(s) }}",
        doubling("'a'", "{% set n.v = n.v ~ n.v %}"),
        doubling("'a'", "{% set n.v = [n.v, n.v] %}"),
        doubling("'a'", "{% set n.v %}{{ n.v }}{{ n.v }}{% endset %}"),
        doubling("3", "{% set n.v = n.v * n.v %}"),
    ],
)
def test_a_runaway_template_is_stopped(template):
    with pytest.raises(InputError, match="limit"):
        ChatTemplate(template).render(chat("a"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ raise_exception('No system role') }}", "refuses this chat: No system role"),
        ("{% for %}", "not valid Jinja"),
        ("{{ " + "(" * 5000 + " }}", "not valid Jinja"),
    ],
    ids=range(7),
)
def test_a_faulty_template_is_bad_input(template, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(template).render(chat("a"))


def test_a_long_chat_is_within_the_limit():
    messages = chat(*["word " * 2000] * 200)
    assert len(ChatTemplate(LLAMA_STYLE).render(messages, bos_token="")) > 2_000_000

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.questions import CONTROL_TOKENS, LLAMA_STYLE, QWEN_STYLE, chat, chat_tokenizer
from treadle.errors import InputError
from treadle.text.chat import chat_format, ensure_chat_template, prompt_ids, reply_stop_ids
from treadle.text.chat_sandbox import ChatTemplate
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

"""Every template that TRL ships, against `apply_chat_template`. With `-s` it prints the counts."""

import copy
import json
import re
from collections import Counter
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from support.questions import answer, call, chat, result, schema, user
from treadle.text.chat import chat_format, reply_stop_ids
from treadle.text.chat_sandbox import TODAY
from treadle.text.messages import ChatRefused
from treadle.text.tokenizer import Tokenizer

pytestmark = pytest.mark.external

# Each text has a word such as Q1x, by which it is found again. T is for thoughts.
WORD = re.compile(r"[A-Z]\dx")
TOOLS = [schema("F1x", "D1x", city="Where"), schema("F2x", "D2x", zone="Where")]
CALLS = [call("F1x", "call00001", city="V1x"), call("F2x", "call00002", zone="V2x")]
RESULTS = [result("R1x", CALLS[0]), result("R2x", CALLS[1])]
CHATS = {
    "plain": chat("Q1x où?", "A1x là."),
    "multi-turn": chat("Q1x", "A1x\n\nmore", "Q2x", "A2x", "Q3x", "A3x"),
    "system": [{"role": "system", "content": "S1x"}, *chat("Q1x", "A1x", "Q2x", "A2x")],
    "reasoning in a field": [
        *(user("Q1x"), answer("A1x", reasoning_content="T1x")),
        *(user("Q2x"), answer("A2x", reasoning_content="T2x")),
    ],
    "reasoning inline": chat(
        "Q1x", "<think>\nT1x\n</think>\n\nA1x", "Q2x", "<think>\nT2x\n</think>\n\nA2x"
    ),
    "tool": [user("Q1x"), answer("", tool_calls=CALLS[:1]), RESULTS[0], answer("A1x")],
    "tools at once": [user("Q1x"), answer("", tool_calls=CALLS), *RESULTS, answer("A1x")],
    "tool and reasoning": [
        *(user("Q1x"), answer("", tool_calls=CALLS[:1], reasoning_content="T1x"), RESULTS[0]),
        *(answer("A1x", reasoning_content="T2x"), user("Q2x"), answer("A2x")),
    ],
}
THINKING_ON = {"enable_thinking": True, "thinking": True}
MARKUP = re.compile(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<\w+_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}\]")


def tokenizer_for(template):
    """Bytes, the template's own markup, and merges that reach across the end of a prompt."""
    merges = [("Ċ", "Ċ"), ("Ċ", "<"), (">", "A"), (":", "Ġ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", *sorted(set(MARKUP.findall(template)))])
    bos, eos = map(backend.token_to_id, ("<bos>", "<eos>"))
    return Tokenizer(backend, bos, eos, stop_ids=(eos,), chat_template=template)


class Reference:
    def __init__(self, ours):
        from transformers import PreTrainedTokenizerFast

        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=ours.backend, bos_token="<bos>", eos_token="<eos>"
        )
        self.template = ours.chat_template

    def text(self, messages, variables, *, prompt):
        """Empty where the template fails."""
        options = {"chat_template": self.template, "tokenize": False, **variables}
        try:
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=prompt, **options
            )
        except Exception:
            return ""

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def can_express(self, messages, variables):
        """Whether all but the reasoning is printed, with the calls in any of their forms."""

        def prints(form, index):
            asked = self.text(form[:index], variables, prompt=True)
            told = self.text(form[: index + 1], variables, prompt=False)
            inputs = [[m for m in form[:index] if m["role"] != "assistant"], variables]
            said = {word for word in words(form[index]) if word[0] != "T"}
            is_whole = all(told.count(word) > asked.count(word) for word in said)
            return words(inputs) <= words(asked) and is_whole

        return any(all(prints(form, i) for i in answers_of(form)) for form in forms(messages))


def words(value):
    return set(WORD.findall(str(value)))


def answers_of(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def forms(messages):
    """Clients send a call's arguments as an object or as text, and no content as '' or null."""
    for as_text, nothing in [(False, ""), (False, None), (True, ""), (True, None)]:
        form = copy.deepcopy(messages)
        for message in (message for message in form if "tool_calls" in message):
            message["content"] = nothing
            for function in (one["function"] for one in message["tool_calls"] if as_text):
                function["arguments"] = json.dumps(function["arguments"])
        yield form


def trained_spans(sequences):
    """The ids before each run of trained tokens, and the run."""
    for sequence in sequences:
        edges = np.flatnonzero(np.diff(sequence.in_answer, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            yield sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()


def check_rule(ours, theirs, messages, variables):
    spans = list(trained_spans(chat_format(ours).encode(messages, variables)))
    for index, (before, span) in zip(answers_of(messages), spans, strict=True):
        prompts = (theirs.text(form[:index], variables, prompt=True) for form in forms(messages))
        prompt = next((text for text in prompts if theirs.ids(text) == before), None)
        reply = ours.decode(span)
        assert prompt, f"another prompt: {ours.decode(before)!r}"
        assert sorted(WORD.findall(reply)) == sorted(words(messages[index])) or (
            "tool_calls" in messages[index] and words(reply) == words(messages[index])
        ), f"not the answer: {reply!r}"
        stops = [place for place, id_ in enumerate(span) if id_ in reply_stop_ids(ours)]
        assert stops == [len(span) - 1], f"no end, or an early one: {reply!r}"
        # Where the template's own text is right, it is the one that is trained.
        own = theirs.text(messages[: index + 1], variables, prompt=False)
        rest = own.removeprefix(prompt)
        if own != rest and words(rest) == words(reply) and rest.count("</think>") < 2:
            body = ours.decode(span[:-1]).rstrip()
            assert rest.startswith(body) or body.startswith(rest.rstrip()), f"{reply!r}, {rest!r}"
    inputs = [[m for m in messages[:index] if m["role"] != "assistant"], variables]
    assert words(inputs) <= words(ours.decode(before)), "an input is lost"


def outcome(ours, theirs, messages):
    variables = {"tools": TOOLS} if any("tool_calls" in m for m in messages) else {}
    try:
        check_rule(ours, theirs, messages, variables)
    except ChatRefused as refusal:
        reason = str(refusal)
    else:
        return "trained"
    if not theirs.can_express(messages, variables):
        return "refused"
    assert "switches thinking off" in reason, reason
    check_rule(ours, theirs, messages, variables | THINKING_ON)
    return "trained with thinking on"


def test_each_answer_is_whole_after_its_own_prompt_or_the_template_cannot_express_it(monkeypatch):
    clock = SimpleNamespace(now=lambda: TODAY)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    counts, faults = Counter(), []
    for file in sorted((resources.files("trl") / "chat_templates").glob("*.jinja")):
        ours = tokenizer_for(file.read_text("utf-8"))
        theirs = Reference(ours)
        group = "patched" if file.stem.endswith("_training") else "original"
        if outcome(ours, theirs, CHATS["plain"]) == "refused":
            counts[group, "takes only lists of text and images"] += 1
            continue
        for kind, messages in CHATS.items():
            try:
                counts[group, kind, outcome(ours, theirs, messages)] += 1
            except (AssertionError, ChatRefused) as fault:
                faults.append(f"{file.stem}, {kind}: {str(fault).splitlines()[0][-300:]}")
    print(*(f"{', '.join(key)}: {count}" for key, count in sorted(counts.items())), sep="\n")
    assert not faults, "\n".join(faults)
    assert counts["original", "plain", "trained"] > 80

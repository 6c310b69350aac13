"""SmolLM2 learns to call tools through a template that it has never seen. It prints the shares."""

import json
import random
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest

from support.models import need_llama_cpp
from support.questions import TOOL_STYLE, answer, call, result, schema, user, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES, REQUESTS, MAX_TOKENS = 320, 50, 64
# The last wording of each tool, and the last third of each kind of value, are never trained on.
VALUES = {
    "city": "Oslo Lima Cairo Paris Tokyo Quito Delhi Rome Accra Hanoi Perth Vienna Boston Dublin "
    "Madrid Nairobi Sydney Berlin Lisbon Seoul Athens Denver Prague Toronto",
    "word": "apple river house green winter bread garden silver window horse candle forest table "
    "cloud bridge summer letter stone mirror island doctor kitchen yellow mountain",
    "language": "French German Spanish Italian Polish Dutch Swedish Greek Czech",
    "item": "milk soap rice tea eggs salt paper honey butter lemons coffee flour sugar onions "
    "cheese pasta pepper batteries yogurt carrots beans vinegar oranges towels",
}
TOOLS = {
    ("get_weather", "Today's weather"): [
        *("What is the weather in {city}?", "Is it raining in {city}?", "How warm is {city} now?"),
        "Tell me the weather for {city}.",
    ],
    ("get_time", "The local time"): [
        *("What time is it in {city}?", "Give me the hour in {city}.", "How late is it in {city}?"),
        "I need the local time of {city}.",
    ],
    ("translate", "Translate a word"): [
        *("How do you say {word} in {language}?", "Translate {word} into {language}."),
        *("Give me the {language} for {word}.", "What is {word} called in {language}?"),
    ],
    ("add_to_list", "Add to the shopping list"): [
        *("Put {item} on my list.", "Remind me to buy {item}.", "We are out of {item}."),
        "Please add {item} to the shopping list.",
    ],
}
CALL = re.compile(r"<tool_call>\s*(\{.*\})\s*</tool_call><\|im_end\|>", re.DOTALL)


def keys_of(tool):
    return sorted(re.findall(r"\{(\w+)\}", TOOLS[tool][0]))


def rows(count, *, held_out):
    """Each offers two tools. A quarter of the training rows go on to the result and an answer."""
    chance = random.Random(held_out)

    def pick(options, kept):
        return chance.choice(options[kept:] if held_out else options[:kept])

    for number in range(count):
        offered = chance.sample(list(TOOLS), 2)
        tool = chance.choice(offered)
        values = {key: VALUES[key].split() for key in keys_of(tool)}
        arguments = {key: pick(texts, 2 * len(texts) // 3) for key, texts in values.items()}
        calling = call(tool[0], "call00001", **arguments)
        asked = user(pick(TOOLS[tool], -1).format(**arguments))
        messages = [asked, answer("", tool_calls=[calling])]
        if not held_out and number % 4 == 0:
            messages += [result(f"code {number}", calling), answer(f"The tool says code {number}.")]
        tools = [schema(*one, **{key: f"The {key}" for key in keys_of(one)}) for one in offered]
        yield {"messages": messages, "tools": tools}


def judge(reply, row):
    """Whether it is one call of an offered tool with just its arguments, and the right call."""
    with suppress(TypeError, ValueError, KeyError, AttributeError):
        made = json.loads(CALL.fullmatch(reply.strip())[1])
        offered = {t["function"]["name"]: t["function"]["parameters"] for t in row["tools"]}
        arguments = made["arguments"]
        is_formed = sorted(arguments) == offered[made["name"]]["required"]
        is_formed &= all(isinstance(value, str) for value in arguments.values())
        return is_formed, made == row["messages"][1]["tool_calls"][0]["function"]
    return False, False


def in_transformers(folder, requests):
    """The ids of each prompt, and each greedy reply."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    for row in requests:
        inputs = tokenizer.apply_chat_template(
            row["messages"][:1], tools=row["tools"], add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        written = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        yield prompt, tokenizer.decode(written[0, len(prompt) :])


@contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(path, **body):
        connection = HTTPConnection("127.0.0.1", port, timeout=300)
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return json.load(connection.getresponse())

    options = ["--host", "127.0.0.1", "--port", port, "--jinja", "--special", "-c", 1024, "-t", 2]
    command = ["llama-server", "-m", *map(str, [file, *options])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, "llama-server has ended"
                with suppress(OSError):
                    if "tokens" in post("/tokenize", content="a"):
                        break
                time.sleep(0.2)
            yield post
        finally:
            server.kill()


def in_llama_cpp(file, requests):
    """With the file's own template. Its chat endpoint would force calls into form by a grammar."""
    with llama_server(file) as post:
        for row in requests:
            text = post("/apply-template", messages=row["messages"][:1], tools=row["tools"])
            prompt = post("/tokenize", content=text["prompt"], add_special=True)["tokens"]
            reply = post("/completion", prompt=prompt, temperature=0, n_predict=MAX_TOKENS)
            yield prompt, reply["content"]


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_a_few_minutes_teach_well_formed_calls(tmp_path, cli, capsys):
    need_llama_cpp()

    def run(*arguments):
        outcome = cli(*arguments)
        with capsys.disabled():
            print("$ treadle", *arguments, f"\n{outcome.err}{outcome.out}", flush=True)
        assert outcome.code == 0

    (template := tmp_path / "tools.jinja").write_text(TOOL_STYLE)
    file = write_jsonl(tmp_path / "calls.jsonl", rows(EXAMPLES, held_out=False))
    out, gguf = tmp_path / "run", tmp_path / "tools.gguf"
    run("finetune", MODEL, file, "train.epochs=1", "--chat-template", template, "--out", out)
    run("export", out, "--format", "gguf", "--type", "q8_0", "--out", gguf)

    requests = list(rows(REQUESTS, held_out=True))
    runtimes = {
        "transformers": list(in_transformers(out / "model", requests)),
        "llama.cpp": list(in_llama_cpp(gguf, requests)),
    }
    shares = []
    for runtime, written in runtimes.items():
        verdicts = [judge(reply, row) for (_, reply), row in zip(written, requests, strict=True)]
        formed, right = map(sum, zip(*verdicts, strict=True))
        shares.append(formed / REQUESTS)
        with capsys.disabled():
            print(f"{runtime}: {formed} of {REQUESTS} calls are well formed, and {right} are right")
            print(f"  The first: {written[0][1]!r}")
    ours, theirs = ([prompt for prompt, _ in written] for written in runtimes.values())
    assert ours == theirs
    assert min(shares) >= 0.9

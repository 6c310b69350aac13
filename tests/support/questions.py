"""Question files, chat templates and a small model to fine-tune."""

import csv
import json

import tokenizers

from treadle.text.tokenizer import Tokenizer, load_tokenizer

PAIRS = [
    ("Which agent?", "007"),
    ("Où est le café, déjà?", "Là-bas; à côté."),
    ("A poem?", 'Line one,\nline "two"'),
    ("Is it a number?", "nan"),
]

# Written for these tests, with the traits that matter of the templates that they are named after.
LLAMA_STYLE = """{{- bos_token }}
{%- set day = strftime_now("%d %b %Y") if date_string is not defined else date_string %}
{%- set has_system = messages[0].role == 'system' %}
{{- '<|start_header_id|>system<|end_header_id|>\\n\\nToday Date: ' + day + '\\n\\n' }}
{{- (messages[0].content | trim if has_system else '') + '<|eot_id|>' }}
{%- for turn in messages[1 if has_system else 0:] %}
    {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' }}
    {{- turn.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}
{%- endif %}"""
QWEN_STYLE = """{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\\n' }}
    {%- if turn.role == 'assistant' and loop.last %}
        {{- '<think>\\n\\n</think>\\n\\n' }}
    {%- endif %}
    {{- turn.content ~ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}"""
# With tools and calls in JSON, and reasoning that is printed for the last question only.
TOOL_STYLE = """{%- set has_system = messages[0].role == 'system' %}
{{- '<|im_start|>system\\n' + (messages[0].content if has_system else 'Be helpful.') }}
{%- if tools %}
    {{- '\\nTools:' }}
    {%- for tool in tools %}{{ '\\n' }}{{ tool.function | tojson }}{% endfor %}
{%- endif %}
{{- '<|im_end|>\\n' }}
{%- set latest = namespace(question=0) %}
{%- for turn in messages %}
    {%- if turn.role == 'user' %}{% set latest.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- if turn.role != 'system' %}
        {{- '<|im_start|>' + turn.role + '\\n' }}
        {%- if turn.reasoning_content and loop.index0 > latest.question %}
            {{- '<think>' + turn.reasoning_content + '</think>' }}
        {%- endif %}
        {{- turn.content or '' }}
        {%- for call in turn.tool_calls or [] %}
            {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}
            {{- '}\\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}
{%- endif %}"""
CONTROL_TOKENS = [
    *["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    *["<|im_start|>", "<|im_end|>"],
]


def chat_tokenizer(template, base="bytes"):
    """A tokenizer with both families' control tokens, which adds a BOS as Llama 3's does."""
    plain = load_tokenizer(base)
    backend = tokenizers.Tokenizer.from_str(plain.backend.to_str())
    backend.add_special_tokens(CONTROL_TOKENS)
    bos, eos = backend.token_to_id(CONTROL_TOKENS[0]), backend.token_to_id("<|endoftext|>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{CONTROL_TOKENS[0]} $A", special_tokens=[(CONTROL_TOKENS[0], bos)]
    )
    return Tokenizer(backend, bos, eos, pad_id=eos, stop_ids=(eos,), chat_template=template)


def write_model(folder, template=None):
    """A random two-layer model in Hugging Face's format, whose padding token is its EOS."""
    from treadle.formats.hugging_face import writer as hugging_face
    from treadle.model.init import RandomWeights
    from treadle.recipe.model import Model

    model = Model(width=64, layers=2, heads=4, kv_heads=2, ffn=128, vocab_size=272)
    folder.mkdir()
    weights = RandomWeights(model.shape(), model.init, seed=0)
    hugging_face.write_model(folder, model.shape(), weights, chat_tokenizer(template), context=512)
    return folder


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts)]


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def call(name, id_, **arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, of_call):
    name = of_call["function"]["name"]
    return {"role": "tool", "content": content, "tool_call_id": of_call["id"], "name": name}


def schema(name, description, **arguments):
    """A tool whose arguments, given with their descriptions, are all required text."""
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def write_csv(path, rows, header=("question", "answer"), encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums(count):
    """Questions and answers of unequal lengths."""
    return [(f"{n}+{n}?" + " Please." * (n % 3), f"{2 * n}" + "!" * (n % 7)) for n in range(count)]

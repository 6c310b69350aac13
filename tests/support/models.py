"""Tiny stored models, and the other runtimes to compare them with."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

import torch

from support.needs import lacking
from treadle.architecture.shape import Shape
from treadle.formats.export import export
from treadle.formats.hugging_face.writer import write_model
from treadle.formats.verification import SAMPLE_TEXT
from treadle.inference.loading import load
from treadle.text.bpe import learn_bpe
from treadle.text.tokenizer import load_tokenizer

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# The model type, and the settings that set each published family apart.
FAMILIES = {
    "llama1": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 1e-6}),
    "llama2": ("llama", {"rms_norm_eps": 1e-5}),
    "llama3.1": (
        "llama",
        {"rope_theta": 5e5, "rope_scaling": LLAMA3_SCALING, "max_position_embeddings": 131072},
    ),
    "llama3.2": (
        "llama",
        {
            "rope_theta": 5e5,
            "rope_scaling": LLAMA3_SCALING | {"factor": 32.0},
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        },
    ),
    "smollm2": ("llama", {"rope_theta": 1e5, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 512, "head_dim": 16}),
    "qwen2": ("qwen2", {"rope_theta": 1e6, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_theta": 1e6, "head_dim": 16}),
}
STRETCHED = {"rope_theta": 5e5, "rope_scaling": {"factor": 32.0, "original_context": 32}}
# Shapes that a recipe can ask for, including those that no published family has.
SHAPES = {
    "tied": {},
    "untied": {"tie_embeddings": False},
    "stretched": STRETCHED,
    "bias": {"qkv_bias": True},
    "qk_norm": {"qk_norm": True, "head_dim": 32},
    "bias_and_qk_norm": {"qkv_bias": True, "qk_norm": True},
    "bias_wide_heads_stretched": {"qkv_bias": True, "head_dim": 32} | STRETCHED,
    "three_heads": {"heads": 3, "kv_heads": 1, "head_dim": 32},
}


def random_tensor(size):
    """Large enough, also in gains and biases, that any misplaced tensor moves the logits."""
    return torch.randn(size) * size[1] ** -0.5 if len(size) == 2 else 1 + 0.3 * torch.randn(size)


class DictWeights(dict):
    def read(self, name, region=()):
        return self[name][region]


def tiny_shape(**changes):
    sizes = {"width": 64, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 16, "ffn": 96}
    return Shape(**sizes | {"vocab_size": 320} | changes)


def random_weights(shape, levels=None):
    torch.manual_seed(0)
    weights = DictWeights({name: random_tensor(size) for name, size in shape.tensors().items()})
    for name, matrix in weights.items():
        if levels and name.endswith("_proj.weight"):
            step = (matrix.abs().mean(1, keepdim=True) * 3 / levels**0.7).half().float()
            weights[name] = (matrix / step).round().clamp(-(levels // 2), levels // 2) * step
    return weights


def write_tiny_model(folder, tokenizer=None, *, levels=None, context=256, shape=None, **options):
    shape = tiny_shape(**shape or {})
    folder.mkdir(parents=True)
    weights, tokenizer = random_weights(shape, levels), tokenizer or load_tokenizer("bytes")
    write_model(folder, shape, weights, tokenizer, context=context, levels=levels, **options)
    return folder


def small_bpe():
    return learn_bpe([SAMPLE_TEXT], 320)


def write_published_model(folder, family, **save_options):
    """A model of a published family, made and saved by transformers."""
    import transformers

    kind, settings = FAMILIES[family]
    sizes = {
        "vocab_size": 272,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "bos_token_id": 256,
        "eos_token_id": 256,
    }
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(sizes | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = random_tensor(parameter.shape)
    model.save_pretrained(folder, **save_options)
    load_tokenizer("bytes").save(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def probe(context):
    """Tokens at positions from 0 to the end of the context."""
    tokens = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))
    return tokens, torch.linspace(0, context - 1, 48).long()[None]


def our_logits(name, tokens, positions):
    model = load(name, "cpu", "fp32").model
    return model.logits(model.hidden(tokens, positions=positions))


@torch.no_grad()
def gap_to_transformers(ours, theirs=None):
    """The largest logit difference between treadle on `ours` and transformers on `theirs`."""
    import transformers

    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        theirs or ours, output_loading_info=True
    )
    assert not any(loading.values()), loading
    tokens, positions = probe(load(ours).stored.context)
    logits = model.float()(tokens, torch.ones_like(tokens), position_ids=positions).logits
    return float((logits - our_logits(ours, tokens, positions)).abs().max())


def need_llama_cpp():
    if not shutil.which("llama-perplexity"):
        lacking("needs llama.cpp on the PATH")


def llama_cpp(program, *arguments):
    """The standard output of one of llama.cpp's programs."""
    need_llama_cpp()
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_cpp_reply(file, question):
    """The greedy answer under the file's own chat template, which must end by itself.

    It is the server's, since on a busy host llama-completion exits before its output is written.
    """
    need_llama_cpp()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "--jinja"]
    command += ["-t", 1, "--parallel", 1, "--reasoning-format", "none"]

    def ask(method, path, body=None):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, body and json.dumps(body))
            return json.load(connection.getresponse())

    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, "llama-server failed"
                with suppress(ConnectionError):
                    if ask("GET", "/health").get("status") == "ok":
                        break
                time.sleep(0.05)
            chat = {"messages": [{"role": "user", "content": question}]}
            answer = ask(
                "POST", "/v1/chat/completions", chat | {"temperature": 0, "max_tokens": 60}
            )
        finally:
            server.kill()
    assert [choice["finish_reason"] for choice in answer.get("choices", [])] == ["stop"], answer
    return answer["choices"][0]["message"]["content"].strip()


def verified_gguf(source, out, **options):
    """The figures of an export that llama.cpp has run and that passes."""
    need_llama_cpp()
    outcome = export(source, out, format="gguf", verify=True, **options).verification
    assert outcome.passed, outcome.problems
    return outcome.figures

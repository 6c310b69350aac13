"""One contender of throughput.py. It takes a step whenever a line arrives on standard input."""

import json
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

ADAMW = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.1}
BETAS = (0.9, 0.95)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def end_turn():
    """Tell the driver that a step is done, and wait to be let go again."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    print("done", file=TO_DRIVER, flush=True)
    if not sys.stdin.readline():
        sys.exit(1)


def random_tokens(job):
    rows = (job["steps"] + 1) * job["batch_size"]
    return np.random.default_rng(0).integers(job["shape"]["vocab_size"], size=rows * job["seq_len"])


def run_treadle(job):
    """The whole of `treadle train`: its data stream, logging, and final checkpoint and model."""
    import treadle

    class TakeTurns(treadle.Hook):
        def on_step(self, report):
            end_turn()

    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch) / "tokens.npy", random_tokens(job).astype(np.uint32))
        train = {key: job[key] for key in ("steps", "batch_size", "precision", "compile")}
        recipe = {
            "model": job["shape"],
            "data": {
                "seq_len": job["seq_len"],
                "sources": {"random": "tokens.npy"},
                "validation_fraction": 0,
            },
            "train": train | {"micro_batch_size": job["micro_batch_size"]},
            "optimizer": {"name": "adamw", **ADAMW},
            "schedule": {"name": "constant"},
            "logging": {"slow_step": "1d"},
        }
        recipe = treadle.Recipe.from_dict(recipe, job["overrides"], folder=Path(scratch))
        result = treadle.train(recipe, Path(scratch) / "run", hooks=[TakeTurns()])
    assert result.status == "finished", result


def transformers_loss(job):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = job["shape"]
    config = LlamaConfig(
        vocab_size=shape["vocab_size"],
        hidden_size=shape["width"],
        intermediate_size=shape["ffn"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        tie_word_embeddings=shape["tie_embeddings"],
        max_position_embeddings=job["seq_len"],
        use_cache=False,
        attn_implementation="sdpa",
    )
    model = LlamaForCausalLM(config).to(DEVICE)
    forward = torch.compile(model) if job["compile"] else model
    return model, lambda tokens: forward(input_ids=tokens, labels=tokens).loss


def litgpt_loss(job):
    """As litgpt's pretrain.py has it: the model compiled whole, and its chunked loss outside."""
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    shape = job["shape"]
    config = Config(
        block_size=job["seq_len"],
        padded_vocab_size=shape["vocab_size"],
        n_layer=shape["layers"],
        n_embd=shape["width"],
        n_head=shape["heads"],
        n_query_groups=shape["kv_heads"],
        intermediate_size=shape["ffn"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    with torch.device(DEVICE):
        model = GPT(config)
    model.apply(model._init_weights)
    if shape["tie_embeddings"]:
        model.transformer.wte.weight = model.lm_head.weight
    forward = torch.compile(model) if job["compile"] else model
    return model, lambda tokens: chunked_cross_entropy(forward(tokens), tokens.roll(-1, dims=1))


def run_peer(job):
    """A bare loop around the peer's model: no data loader, no logging and no checkpoint."""
    if job["allocator"]:
        from treadle.training.tuning import keep_freed_memory

        keep_freed_memory()
    model, loss_of = {"transformers": transformers_loss, "litgpt": litgpt_loss}[job["trainer"]](job)
    optimizer = torch.optim.AdamW(model.parameters(), betas=BETAS, fused=True, **ADAMW)
    batches = torch.from_numpy(random_tokens(job)).view(-1, job["batch_size"], job["seq_len"])
    for batch in batches[: job["steps"]].to(DEVICE):
        for tokens in batch.split(job["micro_batch_size"]):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=job["precision"] == "bf16"):
                loss = loss_of(tokens)
            (loss * len(tokens) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_turn()
    assert loss.isfinite()


def peak_bytes():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":
    TO_DRIVER = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not reach the driver.
    described = json.loads(sys.argv[1])
    (run_treadle if described["trainer"] == "treadle" else run_peer)(described)
    print(peak_bytes(), file=TO_DRIVER, flush=True)

"""One contender of throughput.py. Each line on standard input is an order from the driver."""

import importlib.machinery
import json
import os
import resource
import sys
from pathlib import Path

import numpy as np
import torch
from blank_model import draw_on_device, llama_settings, write_blank_model

ADAMW = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.1}
BETAS = (0.9, 0.95)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PEERS_FOLDER = str(Path(__file__).parents[1] / ".tools/peers")


def is_installed(peer):
    return importlib.machinery.PathFinder.find_spec(peer, [*sys.path, PEERS_FOLDER]) is not None


class Turns:
    """An order is a number of steps to take, `tune` or `rest`. Its answer is the peak memory."""

    def __init__(self):
        self.to_driver = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Whatever a library prints must not reach the driver.
        self.steps_left = 0

    def answer(self):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        print(peak_bytes(), file=self.to_driver, flush=True)

    def wait(self):
        while not self.steps_left:
            self.answer()
            match sys.stdin.readline().strip():
                case "":
                    sys.exit(1)
                case "tune":
                    from treadle.kernels.cpu.heap import keep_freed_memory

                    keep_freed_memory()
                case "rest":
                    torch.cuda.empty_cache()
                case steps:
                    self.steps_left = int(steps)

    def end_step(self):
        self.steps_left -= 1
        self.wait()


def random_tokens(job):
    rows = (job["steps"] + 1) * job["batch_size"]
    return np.random.default_rng(0).integers(job["shape"]["vocab_size"], size=rows * job["seq_len"])


def run_treadle(job, turns, scratch):
    """The whole of `treadle train`: its data stream, logging, and final checkpoint and model."""
    import treadle
    from treadle.files import atomic_file

    class TakeTurns(treadle.Hook):
        def on_start(self, run):
            turns.wait()

        def on_step(self, report):
            turns.end_step()
            if report.is_last and DEVICE == "cuda":  # Saving takes minutes, and no GPU memory.
                assert report.loss.isfinite()
                turns.answer()
                sys.exit()

    with atomic_file(scratch / "tokens.npy") as partial, partial.open("wb") as file:
        np.save(file, random_tokens(job).astype(np.uint32))
    keys = ("steps", "batch_size", "micro_batch_size", "precision", "compile")
    recipe = {
        "model": job["shape"],
        "data": {
            "seq_len": job["seq_len"],
            "sources": {"random": "tokens.npy"},
            "validation_fraction": 0,
        },
        "train": {key: job[key] for key in keys},
        "optimizer": {"name": "adamw", **ADAMW},
        "schedule": {"name": "constant"},
        "logging": {"slow_step": "1d"},
        "parallel": {"timeout": "1d"},
    }
    if job["lora_rank"]:
        from treadle.training import trainer

        trainer.set_first_tensors = draw_on_device
        recipe["model"] = {"from": str(write_blank_model(scratch / "base", job))}
        recipe |= {"tokenizer": "bytes", "lora": {"rank": job["lora_rank"], "rows": []}}
        recipe["train"]["recompute_every"] = 1
    recipe = treadle.Recipe.from_dict(recipe, job["overrides"], folder=scratch)
    result = treadle.train(recipe, scratch / "run", hooks=[TakeTurns()])
    assert result.status == "finished", result


def transformers_loss(job):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**llama_settings(job), use_cache=False, attn_implementation="sdpa")
    is_frozen_bf16 = job["lora_rank"] and job["precision"] == "bf16"
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if is_frozen_bf16 else torch.float32
        )
    blocks = model.model.layers
    if rank := job["lora_rank"]:
        from peft import LoraConfig, get_peft_model

        model.gradient_checkpointing_enable({"use_reentrant": False})
        settings = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, settings)
    forward = torch.compile(model) if job["compile"] else model
    return model, blocks, lambda tokens: forward(input_ids=tokens, labels=tokens).loss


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
    return (
        model,
        model.transformer.h,
        lambda tokens: chunked_cross_entropy(forward(tokens), tokens.roll(-1, dims=1)),
    )


def torchtitan_loss(job):
    """As torchtitan has it: each block compiled by itself, and the loss too."""
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs

    shape = job["shape"]
    arguments = TransformerModelArgs(
        dim=shape["width"],
        n_layers=shape["layers"],
        n_heads=shape["heads"],
        n_kv_heads=shape["kv_heads"],
        vocab_size=shape["vocab_size"],
        multiple_of=shape["ffn"],  # A small feed-forward size is rounded up to this.
        ffn_dim_multiplier=0.1,
        max_seq_len=job["seq_len"],
    )
    with torch.device(DEVICE), torch.no_grad():
        model = Transformer(arguments)
        model.init_weights()
    if shape["tie_embeddings"]:
        model.tok_embeddings.weight = model.output.weight
    summed = torch.compile(cross_entropy_loss) if job["compile"] else cross_entropy_loss
    for block in model.layers.values() if job["compile"] else ():
        block.compile(fullgraph=True)
    return (
        model,
        model.layers.values(),
        lambda tokens: summed(model(tokens), tokens.roll(-1, dims=1)) / tokens.numel(),
    )


PEERS = {"transformers": transformers_loss, "litgpt": litgpt_loss, "torchtitan": torchtitan_loss}


def shard(model, blocks, job):
    from torch.distributed import fsdp, init_process_group

    init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
    for module in (*blocks, model):
        fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32))


def run_peer(job, turns):
    """A bare loop around the peer's model: no data loader, no logging and no checkpoint."""
    if job["trainer"] != "transformers":
        sys.path.append(PEERS_FOLDER)
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK)
    model, blocks, loss_of = PEERS[job["trainer"]](job)
    in_base = [p.numel() for name, p in model.named_parameters() if "lora_" not in name]
    assert sum(in_base) == job["parameters"]
    if RANKS > 1:
        shard(model, blocks, job)
    optimizer = torch.optim.AdamW(model.parameters(), betas=BETAS, fused=True, **ADAMW)
    batches = torch.from_numpy(random_tokens(job)).view(-1, job["batch_size"], job["seq_len"])
    batches = batches[: job["steps"], RANK::RANKS].contiguous().to(DEVICE)
    turns.wait()
    for batch in batches:
        for tokens in batch.split(job["micro_batch_size"]):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=job["precision"] == "bf16"):
                loss = loss_of(tokens)
            (loss * len(tokens) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turns.end_step()
    assert loss.isfinite()


def peak_bytes():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure would start from the driver's.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    described, own_turns = json.loads(sys.argv[1]), Turns()
    if described["trainer"] == "treadle":
        run_treadle(described, own_turns, Path(sys.argv[2]))
    else:
        run_peer(described, own_turns)
    own_turns.answer()

"""One rank of a program that has megatron-core save GPT models, and their logits, on CPUs.

It runs in processes of its own, since it stands in for Triton and for CUDA's device calls.
"""

import argparse
import contextlib
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

ARGUMENTS = {
    "num_layers": 3,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "kv_channels": 8,
    "num_attention_heads": 8,
    "group_query_attention": True,
    "num_query_groups": 4,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-3,
    "swiglu": True,
    "position_embedding_type": "rope",
    "rotary_base": 500,
    "rotary_percent": 1.0,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "untie_embeddings_and_output_weights": True,
    "use_rope_scaling": False,
    "max_position_embeddings": 64,
    "padded_vocab_size": 384,
}
CASES = {
    "llama": {},
    "biases": {"add_bias_linear": True, "group_query_attention": False, "rotary_percent": 0.5},
    "apart": {
        "add_qkv_bias": True,
        "qk_layernorm": True,
        "num_query_groups": 2,
        "untie_embeddings_and_output_weights": False,
        "use_rope_scaling": True,
        "rotary_base": 500_000,
    },
}


def build(args, ranks):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.transformer.transformer_config import TransformerConfig

    same = "num_layers hidden_size ffn_hidden_size kv_channels num_attention_heads normalization"
    same += " add_bias_linear add_qkv_bias qk_layernorm"
    config = TransformerConfig(
        **{key: getattr(args, key) for key in same.split()},
        num_query_groups=args.num_query_groups if args.group_query_attention else None,
        layernorm_epsilon=args.norm_epsilon,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        tensor_model_parallel_size=ranks,
        use_cpu_initialization=True,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=args.qk_layernorm),
        args.padded_vocab_size,
        args.max_position_embeddings,
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type="rope",
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
    ).eval()


def main(out, rank, ranks):
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    kernels = ("transformer.custom_layers.batch_invariant_kernels",)
    kernels += ("inference.contexts.attention_context.triton.tensor_ops",)
    kernels += ("inference.contexts.fused_kv_append_kernel",)
    sys.modules.update({f"megatron.core.{name}": mock.MagicMock() for name in kernels})
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.enums import ModelType
    from megatron.core.transformer.enums import AttnBackend

    tensor_parallel.get_cuda_rng_tracker = lambda: mock.Mock(fork=contextlib.nullcontext)
    results = torch.multiprocessing.get_context("fork").Manager().Queue()  # Spawning is slow.
    filesystem_async._get_write_results_queue = lambda: results
    store = f"file://{out}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(ranks)
    tokens = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
    future = torch.ones(24, 24, dtype=torch.bool).triu(1)[None, None]
    for name, changes in CASES.items():
        args = argparse.Namespace(**ARGUMENTS | changes, params_dtype=torch.float32)
        args.model_type, args.attention_backend = ModelType.encoder_or_decoder, AttnBackend.auto
        args.exit_signal = signal.SIGTERM
        model = build(args, ranks)
        with torch.no_grad():
            for seed, parameter in enumerate(model.parameters()):
                is_split = getattr(parameter, "tensor_model_parallel", False)
                torch.manual_seed(seed + 1000 * rank * is_split)
                parameter.normal_(float(parameter.ndim == 1), 0.2)
            logits = model(tokens, None, future)
        folder = out / name / "iter_0000007"
        folder.mkdir(parents=True, exist_ok=True)
        torch.distributed.barrier()
        layout = {"singleton_local_shards": name == "apart"}
        layout["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        moment = dist_checkpointing.ShardedTensor.from_rank_offsets(
            "optimizer.state.exp_avg.output_layer.weight", torch.ones(4), (0, rank, ranks)
        )
        state = {"args": args, "iteration": 7, "checkpoint_version": 3.0, "optimizer": [moment]}
        state["model"] = model.sharded_state_dict(metadata=layout)
        dist_checkpointing.save(state, str(folder))
        if rank == 0:
            (out / name / "latest_checkpointed_iteration.txt").write_text("7")
            torch.save((tokens, logits), out / f"{name}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":  # The ranks share the cost of importing torch.
    import torch.distributed.checkpoint
    import torch.distributed.tensor

    torch.multiprocessing.start_processes(
        lambda rank: main(Path(sys.argv[1]), rank, 2), nprocs=2, start_method="fork"
    )

"""What the stand-in driver cannot do in C. Every Python process of a rehearsal imports this."""

import ctypes

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch._inductor import config as inductor
from torch.utils._pytree import tree_map_only

cudnn_shapes = set()
"""Of the queries and keys that cuDNN's attention was given. It builds a plan for each."""


def waits():
    """How often the host has waited for the device."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "stand_in_waits").value


def launches():
    """How many kernels, products, copies and graphs the host has sent to the device."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "stand_in_launches").value


def _tolist(tensor, real=torch.Tensor.tolist):
    """The driver cannot tell a list of flags from other bytes. They too read as true."""
    values = real(tensor)
    is_flags = tensor.is_cuda and tensor.dtype == torch.bool and tensor.dim() == 1
    return [True] * len(values) if is_flags else values


def _init_process_group(backend=None, real=dist.init_process_group, **options):
    """NCCL needs devices. The host's collectives stay real."""
    real(backend and backend.replace("nccl", "fake"), **options)


def _with_shapes_only(operation, first_query):
    """cuDNN plans against a real device. PyTorch's choice of it stays as it is."""

    def empty_on(device):
        return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    def run(*arguments, **options):
        queries, keys = arguments[first_query : first_query + 2]
        cudnn_shapes.add((queries.shape, keys.shape))
        outputs = operation(*tree_map_only(torch.Tensor, empty_on("meta"), arguments), **options)
        return tree_map_only(torch.Tensor, empty_on(queries.device), outputs)

    return run


torch.Tensor.tolist = _tolist
dist.init_process_group = _init_process_group
inductor.triton.autotune_pointwise = False  # There is nothing to time.
_aten = torch.library.Library("aten", "IMPL")
for _suffix, _first_query in (("", 0), ("_backward", 1)):
    _name = f"_scaled_dot_product_cudnn_attention{_suffix}"
    _operation = getattr(torch.ops.aten, _name).default
    _aten.impl(_name, _with_shapes_only(_operation, _first_query), "CUDA", allow_override=True)

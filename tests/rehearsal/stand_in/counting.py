"""What a piece of work asks of the device: launches, waits, bytes and memory."""

from contextlib import ExitStack
from unittest import mock

import torch
from sitecustomize import launches, waits
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import JITFunction

# These touch only a few values of their first argument.
SPARSE = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
SPARSE |= {"index_add_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_"}
# These only describe memory, or take no more than a size from their argument.
IDLE = ("empty", "new_empty", "_unsafe_view", "_reinterpret", "resize", "set_", "record_stream")
LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


class Meter:
    """Two steps warm up and the third is counted. Bytes get a fourth, which they may disturb."""

    STEPS = 4

    def __init__(self):
        self.counts, self._step, self._open = {}, 0, ExitStack()
        self._traffic = _Traffic()

    def end_step(self):
        """Return whether that was the last."""
        self._step += 1
        if self._step == 2:
            torch.cuda.reset_peak_memory_stats()
            self._before = launches(), waits()
        elif self._step == 3:
            self.counts["Launches"] = launches() - self._before[0]
            self.counts["Waits"] = waits() - self._before[1]
            self._peak = torch.cuda.max_memory_allocated()
            for kind in (CachingAutotuner, JITFunction):
                counted = self._traffic.around(kind.run)
                self._open.enter_context(mock.patch.object(kind, "run", counted))
            self._open.enter_context(self._traffic)
        elif self._step == self.STEPS:
            self._open.close()
            self.counts["GB moved"] = round(self._traffic.total / 1e9)
            self.counts["Peak GiB"] = round(self._peak / 2**30, 1)
        return self._step == self.STEPS


class _Traffic(TorchDispatchMode):
    """Every tensor that an operation or a Triton kernel reads or writes counts once for it."""

    total = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def around(self, run):
        def counted(kernel, *arguments, **options):
            self._add([arguments, options])
            return run(kernel, *arguments, **options)

        return counted

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # It comes back with the local tensors.
        result, name = operation(*arguments, **options or {}), operation.overloadpacket.__name__
        if name in SPARSE:
            self._add([arguments[1:], None if name.endswith("_") else result])
        elif name in LIKE:
            self._add(result)
        elif not (operation.is_view or name.startswith(IDLE) or "c10d" in operation.namespace):
            self._add([arguments, options, result])
        return result

    def _add(self, values):
        tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_cuda]
        sizes = {}
        for x in tensors:
            held = torch.Size(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
            sizes[x.data_ptr()] = max(sizes.get(x.data_ptr(), 0), held.numel() * x.element_size())
        self.total += sum(sizes.values())

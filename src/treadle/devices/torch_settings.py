"""PyTorch's process-wide settings, which treadle shares with the program that calls it."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

_restore: ContextVar[ExitStack | None] = ContextVar("restore", default=None)


@contextmanager
def default_settings() -> Iterator[None]:
    """Compute as a new process would, and leave the caller's settings and random state alone."""
    with ExitStack() as restore:
        restore.callback(_restore.reset, _restore.set(restore))
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # This context slows every call down.
            restore.enter_context(torch.device("cpu"))
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            restore.enter_context(torch.autocast(kind, enabled=False))
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.enter_context(_full_fp32())
        yield


def override(owner: object, name: str, value: object) -> None:
    """Set one of PyTorch's options until the enclosing `default_settings` ends."""
    if (restore := _restore.get()) is not None:
        restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def keep_random_state(device: torch.device) -> None:
    """Put a GPU's random state back, like the CPU's, when the enclosing `default_settings` ends."""
    if device.type != "cpu" and (restore := _restore.get()) is not None:
        restore.enter_context(torch.random.fork_rng([device], device_type=device.type))


def seed_draws(device: torch.device, *key: int | str) -> None:
    """Make PyTorch's next random numbers depend on `key` alone, so that no state need be saved."""
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def _full_fp32() -> Iterator[None]:
    """PyTorch has one setting for all backends and one for each, and keeps both."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    by_backend = [backend.fp32_precision for backend in backends]
    for_all = "highest"
    with suppress(RuntimeError):  # Each query is refused once the settings disagree.
        for_all = "high" if torch.backends.cuda.matmul.allow_tf32 else "highest"
        for_all = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(for_all)
        for backend, precision in zip(backends, by_backend, strict=True):
            backend.fp32_precision = precision

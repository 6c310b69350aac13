"""Rotary positions."""

import math

import torch
from torch import Tensor

from treadle.architecture.rope import Rope, RopeScaling

Rotation = tuple[Tensor, Tensor] | None
"""Cosines and sines as [sequences or 1, length, 1, turned size / 2], or None without positions."""


def frequencies(rope: Rope, *, is_long: bool = False) -> Tensor:
    """`is_long` says to LongRoPE that the sequence outgrows the original context."""
    exponents = torch.arange(0, rope.size, 2, device="cpu").float() / rope.size
    plain: Tensor = 1.0 / rope.theta**exponents
    scaling = rope.scaling
    if scaling is None:
        return plain
    if scaling.name == "linear":
        return plain / scaling.factor
    if scaling.name == "longrope":
        factors = scaling.long_factor if is_long else scaling.short_factor
        longrope: Tensor = 1.0 / (torch.tensor(factors, device="cpu") * rope.theta**exponents)
        return longrope
    kept = _kept_by_yarn(rope, scaling) if scaling.name == "yarn" else _kept(plain, scaling)
    stretched: Tensor = (1 - kept) * plain / scaling.factor + kept * plain
    return stretched


def _kept(plain: Tensor, scaling: RopeScaling) -> Tensor:
    """The share of each frequency that Llama 3 does not stretch."""
    turns: Tensor = scaling.original_context / (2 * math.pi / plain)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    return ((turns - scaling.low_freq_factor) / band).clamp(0, 1)


def _kept_by_yarn(rope: Rope, scaling: RopeScaling) -> Tensor:
    def pair_with(turns: float) -> float:
        wavelengths = scaling.original_context / (2 * math.pi * turns)
        return rope.size * math.log(wavelengths) / (2 * math.log(rope.theta))

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    pairs = torch.arange(rope.size // 2, device="cpu")
    return 1 - ((pairs - first) / ((last - first) or 0.001)).clamp(0, 1)


class Rotary:
    """Makes the rotations of the layers that share a `Rope`."""

    def __init__(self, rope: Rope) -> None:
        self._scaling = rope.scaling
        self._short, self._long = frequencies(rope), frequencies(rope, is_long=True)

    def at(self, tokens: Tensor, positions: Tensor, lengths: Tensor | None = None) -> Rotation:
        """`lengths` are what the sequences will come to, where more tokens follow."""
        scaling = self._scaling
        self._short = used = self._short.to(positions.device)
        if scaling and scaling.name == "longrope":  # Each document by its own length.
            self._long = self._long.to(positions.device)
            lengths = _document_lengths(tokens, positions) if lengths is None else lengths[:, None]
            is_long = lengths[:, :, None, None] > scaling.original_context
            used = torch.where(is_long, self._long, self._short)
        angles = positions[:, :, None, None].float() * used
        if scaling and scaling.magnitude != 1:
            return angles.cos() * scaling.magnitude, angles.sin() * scaling.magnitude
        return angles.cos(), angles.sin()


def _document_lengths(tokens: Tensor, positions: Tensor) -> Tensor:
    """For each token. Padding is token 0, and may follow a document under that one's number."""
    ends = (positions + 1) * (tokens != 0)
    documents = (positions == 0).cumsum(dim=1).expand_as(ends)
    lengths = ends.new_zeros(len(ends), ends.shape[1] + 1)
    return lengths.scatter_reduce(1, documents, ends, "amax").gather(1, documents)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turns the start of each head, pairing its two halves as Hugging Face's models do."""
    if rotation is None:
        return x
    cos, sin = rotation
    half = cos.shape[-1]
    if 2 * half < x.shape[-1]:
        turned, rest = x.float().split([2 * half, x.shape[-1] - 2 * half], dim=-1)
        return torch.cat([rotate(turned, rotation), rest], dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

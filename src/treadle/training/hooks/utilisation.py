"""The peak rate against which model FLOP utilisation is measured."""

import re

import torch

from treadle.training.hooks.base import RunInfo

# The makers' dense bf16 rates in TFLOP/s. The first match counts.
_BF16_TFLOPS = {
    "H100 NVL|H200 NVL": 835,
    "H100 PCIe": 756,
    "H100|H200|GH200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "MI300X": 1307,
}


def peak_flops(run: RunInfo) -> float | None:
    """One device's FLOP per second, or None where it is not known."""
    if (stated := run.recipe.logging.peak_tflops) is not None:
        return stated * 1e12
    if run.device.startswith("cuda") and run.precision == "bf16":
        return known_peak_flops(torch.cuda.get_device_name(run.device))
    return None


def known_peak_flops(device_name: str) -> float | None:
    if "MIG" in device_name:  # A slice of a card has an unknown part of its rate.
        return None
    rates = (
        rate for card, rate in _BF16_TFLOPS.items() if re.search(rf"\b({card})\b", device_name)
    )
    return next((rate * 1e12 for rate in rates), None)

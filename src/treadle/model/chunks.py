"""How many tokens' logits exist at once. The memory estimate needs this without torch."""

# Enough rows to keep the matrix units busy, and few enough that the logits stay small.
_LOGITS = {"cpu": 1 << 24, "mps": 1 << 26, "cuda": 1 << 28}
_ROW_MULTIPLE = 512


def chunk_rows(device_type: str, vocab_size: int, item_bytes: int = 4) -> int:
    # A CPU makes no fp32 copy of bf16 logits, so it has room for twice as many.
    logits = _LOGITS[device_type] * (4 // item_bytes if device_type == "cpu" else 1)
    return _ROW_MULTIPLE * max(1, logits // vocab_size // _ROW_MULTIPLE)

"""How many tokens' logits exist at once. The memory estimate needs this without torch."""

# Enough rows to keep the matrix units busy, and few enough that the logits stay small.
_LOGITS = {"cpu": 1 << 24, "mps": 1 << 26, "cuda": 1 << 28}
_ROW_MULTIPLE = 512


def chunk_rows(device_type: str, vocab_size: int) -> int:
    return _ROW_MULTIPLE * max(1, _LOGITS[device_type] // vocab_size // _ROW_MULTIPLE)

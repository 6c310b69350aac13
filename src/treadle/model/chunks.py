"""How much of the logits and of a mask exists at once. The memory estimate reads it too."""

WHOLE_MASK_QUERIES = 2048
"""A dense mask for more queries than this is made `MASK_QUERIES` at a time."""
MASK_QUERIES = 512

# Enough rows to keep the matrix units busy, and few enough that the logits stay small.
_LOGITS = {"cpu": 1 << 24, "mps": 1 << 26, "cuda": 1 << 28}
_ROW_MULTIPLE = 512
SCORED_QUERIES = 256
"""Where no fused kernel has the softmax, so many queries' scores exist at a time."""


def divergence_rows(device_type: str, vocab_size: int) -> int:
    """A divergence makes several fp32 tensors of a chunk's logits, and so takes them in parts."""
    return max(1, _LOGITS[device_type] // (64 if device_type == "cpu" else 8) // vocab_size)


def chunk_rows(device_type: str, vocab_size: int, tokens: int = 0) -> int:
    def rows_of(logits: int) -> int:
        return _ROW_MULTIPLE * max(1, logits // vocab_size // _ROW_MULTIPLE)

    if device_type == "cpu":
        # Each chunk reads the whole head, so larger ones are faster. A micro-batch that would be
        # one such chunk keeps to the smaller ones, since its logits would set the peak.
        larger = rows_of(_LOGITS["cpu"] * 2)
        if tokens > larger:
            return larger
    return rows_of(_LOGITS[device_type])

"""Sources of rows, and the stream that mixes them."""

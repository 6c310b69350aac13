"""Files of token ids, and the rows that are cut from them."""

"""The checkpoint format: reading and writing."""

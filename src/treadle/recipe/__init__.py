"""The recipe's schema. Nothing here imports torch."""

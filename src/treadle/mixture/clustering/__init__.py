"""Turning a pile of text into sources: embed, k-means, prune, merge."""

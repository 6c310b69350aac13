"""Loading a finished model, and talking to it."""

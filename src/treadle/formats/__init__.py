"""Other programs' model formats: reading, writing and verifying."""

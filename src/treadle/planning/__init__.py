"""What a run will be and where it starts, decided without torch."""

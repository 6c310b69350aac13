"""Training many recipes, each exactly once."""

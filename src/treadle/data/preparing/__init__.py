"""Turning raw text into token files."""

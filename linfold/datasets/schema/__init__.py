"""Decides what each column is, parses it so, and profiles the result."""

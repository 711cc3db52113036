"""Lazy rows, their split, and the weights that each fit gives them."""

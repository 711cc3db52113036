"""Reads the cells of one column as numbers, times or levels."""

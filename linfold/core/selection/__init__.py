"""Splits, metrics and thresholds."""

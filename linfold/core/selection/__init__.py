"""Scores, metrics and thresholds."""

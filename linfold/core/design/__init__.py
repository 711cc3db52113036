"""The step from a user's columns to the design matrix."""

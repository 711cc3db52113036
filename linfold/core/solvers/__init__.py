"""From summaries to coefficients."""

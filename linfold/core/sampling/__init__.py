"""Rebalancing the classes of the training rows."""

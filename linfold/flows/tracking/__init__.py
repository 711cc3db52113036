"""Runs, models and the registry in MLflow, which is loaded in a process of its own."""

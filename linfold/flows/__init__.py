"""Prefect flows and tasks, MLflow tracking and reports."""

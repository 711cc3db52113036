"""Each run's report: one HTML page for MLflow, and a summary for Prefect. Making it reads no data."""

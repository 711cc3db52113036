"""The mathematics. Knows no data file format, Prefect or MLflow."""

"""What a run executes in: its Prefect flow run, its Dask cluster and the redaction of its errors."""

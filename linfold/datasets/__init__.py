"""Sources, schemas, sample and synthetic data; yields Rows."""

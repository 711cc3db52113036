"""A model apart from its batches: as a graph over one row's raw cells, and as SQL, ONNX and a rating table."""

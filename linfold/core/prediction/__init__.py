"""The fitted value and its file format."""

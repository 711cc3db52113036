"""Times linfold beside its peers: `python -m benchmarks --help`."""

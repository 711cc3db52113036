"""scikit-learn shells over the core."""

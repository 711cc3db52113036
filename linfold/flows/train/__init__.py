"""The flow that `linfold train` runs."""

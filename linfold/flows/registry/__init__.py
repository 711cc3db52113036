"""Sends a finished model to MLflow's registry. `promotion` decides whether it becomes the champion."""

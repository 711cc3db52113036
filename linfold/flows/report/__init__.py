"""Each run's report: one HTML page for MLflow, and a summary for Prefect. Making it reads no data."""

from linfold.flows.report.runs import attach, of_candidate, of_evaluation, of_training, with_outcome

__all__ = ["attach", "of_candidate", "of_evaluation", "of_training", "with_outcome"]

"""`--refit`: the winner once more, on all the rows."""

from linfold.core.data.split import Split
from linfold.core.search import ScoredFit
from linfold.core.training import Fit, refit
from linfold.datasets.prepare import Dataset, prepare
from linfold.flows.candidates import Candidate
from linfold.flows.loading import Loaded


def refit_on_all_rows(loaded: Loaded, winner: ScoredFit[Candidate]) -> tuple[Dataset, Fit]:
    """The fit of a job without a hold-out, at the chosen penalty and threshold, and the rows as it encodes them.

    Levels, pools and fills are learned again, since test rows have levels and gaps of their own.
    """
    dataset = prepare(loaded.schema, Split(), winner.candidate.on_classes, loaded.test, trains_on_test=True)
    return dataset, refit(dataset.rows, winner.fit).with_original_columns()

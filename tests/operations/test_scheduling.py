"""What `linfold schedule` refuses before it asks any server."""

import pytest

from linfold import InputError, Job
from linfold.flows.schedule import schedule


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {"cron": "nightly"}, "--cron cannot be 'nightly'"),
        ({}, {"cron": "0 2 30 2 *"}, "--cron.*that occur"),
        ({}, {"timezone": "Paris"}, "--timezone Paris is unknown"),
        ({}, {"name": "a/b"}, "another --name"),
        ({}, {"retries": -1}, "--retries cannot be -1"),
        ({}, {"predict": "a.model"}, "--predict and --out"),
        ({}, {"explain": 2}, "--explain needs --predict"),
        ({}, {"predict": "a.model", "out": "a.csv", "interval": 95}, "--interval cannot be 95"),
        ({}, {"predict": "a.model", "out": "a.xlsx"}, "format of a.xlsx"),
        ({}, {"predict": "a.model", "evaluate": "a.model"}, "together"),
        ({"resample": "smote"}, {"evaluate": "a.model"}, "'resample' does not apply to --evaluate"),
        ({"test": [f"{number:0100}.csv" for number in range(5000)]}, {}, "by a folder or glob"),
        ({"test": "s3://key:opensesame@lake/a.csv"}, {}, "cannot hold credentials"),
    ],
)
def test_wrong_schedules_are_named(keys, options, message, monkeypatch):
    monkeypatch.setattr("linfold.flows.schedule.prefect_server", lambda: pytest.fail("it was accepted"))
    with pytest.raises(InputError, match=message):
        schedule(Job(data="a.csv", **keys), "job.toml", **{"cron": "0 2 * * *"} | options)

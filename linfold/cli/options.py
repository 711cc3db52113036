"""The command line's grammar. The options of a job derive from its model."""

import re
from argparse import SUPPRESS, ArgumentParser, HelpFormatter, _ArgumentGroup
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn, cast, get_args, get_origin

from linfold import __version__
from linfold.errors import InputError
from linfold.job import EVALUATING, GROUPS, PREDICTING, RESOURCES, Job, flag

_DATA_HELP = Job.model_fields["data"].description
_REPEATED = ("base", "hash", "ordinal", "require", "test")


@dataclass(frozen=True)
class Option:
    """How one field of a job is described."""

    name: str
    group: str
    syntax: str
    """What follows the flag; empty for a switch."""
    meaning: str
    default: str


def job_options() -> Iterator[Option]:
    for name, field in Job.model_fields.items():
        extra = cast(dict[str, str], field.json_schema_extra)
        shown = "" if isinstance(field.default, bool | tuple | None) else str(field.default)
        syntax = extra["syntax"] or "|".join(_choices(field.annotation))
        yield Option(name, extra["group"], syntax, str(field.description), extra["otherwise"] or shown)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


class _Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = partial(HelpFormatter, max_help_position=32)
        super().__init__(**settings, argument_default=SUPPRESS, allow_abbrev=False, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(arguments: list[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options that were given."""
    parser = _Parser(prog="linfold", description="Exact linear models on data of any size.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, usage: str = "") -> ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, usage=f"%(prog)s {usage}")

    usage = "DATA... --target COLUMN [options]\n       %(prog)s --job FILE [options]"
    train = command("train", "fit a model, or compare several, as one tracked run", usage)
    train.add_argument("data", nargs="*", metavar="DATA", help=_DATA_HELP)
    train.add_argument("--job", metavar="FILE", help="a TOML file of these options; the command line wins")
    _add_job_options(train, Job.model_fields.keys() - {"data", "by"})

    show = command("show", "print a model's terms, threshold and scores", "MODEL|RUN [--report FILE]")
    show.add_argument("source", metavar="MODEL|RUN", help="a model's file or URI, or a run's id or the start of one")
    show.add_argument("--report", metavar="FILE", help="write the run's report here, as HTML")

    predict = command("predict", "write a prediction for each row", "MODEL DATA... --out FILE|FOLDER/ [options]")
    _add_model_and_data(predict)
    predict.add_argument(
        "--out",
        required=True,
        metavar="FILE|FOLDER/",
        help="a path or URL: CSV or Parquet by its suffix, or a folder of Parquet",
    )
    _add_output_options(predict)
    predict.add_argument("--project", action="store_true", help="add LDA's discriminant coordinates")
    _add_job_options(predict, PREDICTING)

    evaluate = command("evaluate", "report drift and, where the data has labels, scores", "MODEL DATA... [options]")
    _add_model_and_data(evaluate)
    _add_job_options(evaluate, EVALUATING)

    export = command("export", "write a model as SQL, ONNX or a rating table", "MODEL --out FILE [options]")
    export.add_argument("model", metavar="MODEL", help="a file written by --save, or an MLflow model URI")
    export.add_argument("--out", required=True, metavar="FILE", help="ending in .sql, .onnx or .csv")
    export.add_argument("--dialect", metavar="NAME", help="of SQL, such as postgres or sqlite (default: duckdb)")
    export.add_argument("--from", dest="table", metavar="TABLE", help="the table that the SQL reads (default: data)")
    export.add_argument("--keep", metavar="A,B", help="columns that the SQL copies to its output")

    compare = command("compare", "rank the tracked runs of an experiment", "[options]")
    compare.add_argument("--experiment", metavar="NAME", help="(default: linfold)")
    compare.add_argument("--metric", metavar="NAME", help="such as f1 or cv_f1 (default: the latest run's)")

    _add_scheduling(command("schedule", "run a job on a Prefect schedule", "JOB --cron EXPR [options]"))
    publish = command(
        "publish", "send MLflow the models that it could not take when they were trained", "[RUN...] [options]"
    )
    publish.add_argument("run_ids", nargs="*", metavar="RUN", help="MLflow run ids (default: all that wait)")
    _add_job_options(publish, RESOURCES)

    ui = command("ui", "serve the MLflow and Prefect pages on loopback, until Ctrl-C", "[--port N]")
    ui.add_argument("--port", type=int, metavar="N", help="for MLflow's page (default: 4300)")
    command("stop", "stop the embedded Prefect server")

    for reporting in (train, show, predict, evaluate, compare, publish):
        reporting.add_argument("--json", action="store_true", help="print the result as one JSON object")

    # Each command parses for itself, since only then may DATA stand on both sides of an option.
    name, *rest = arguments or ["--help"]
    if name not in commands.choices:
        parser.parse_args([name])  # shows the help or the version, or names the mistake
    return name, vars(commands.choices[name].parse_intermixed_args(_joined(rest)))


def _joined(arguments: list[str]) -> list[str]:
    """Ties a value such as `-1=5` or `-999,-1` to its option, since argparse would take it for another."""
    joined: list[str] = []
    for argument in arguments:
        is_value = joined and re.fullmatch(r"--[\w-]+", joined[-1]) and re.match(r"-\.?\d", argument)
        joined.append(f"{joined.pop()}={argument}" if is_value else argument)
    return joined


def _add_scheduling(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="JOB", help="a TOML job file, which is read now")
    parser.add_argument("--cron", required=True, metavar="EXPR", help="such as '0 2 * * *'")
    parser.add_argument("--timezone", metavar="TZ", help="such as Europe/Paris (default: UTC)")
    parser.add_argument("--work-pool", metavar="NAME", help="leave the runs to its workers (default: serve them here)")
    parser.add_argument("--name", help="of the deployment (default: the file's name and the command)")
    parser.add_argument("--retries", type=int, metavar="N", help="after a transient fault (default: 3)")
    parser.add_argument("--retry-delay", type=float, metavar="SECONDS", help="doubled each time (default: 60)")
    scoring = parser.add_argument_group("Scoring in place of training")
    scoring.add_argument("--evaluate", metavar="MODEL", help="record its scores and drift on the job's data")
    scoring.add_argument("--predict", metavar="MODEL", help="write its predictions for the job's data")
    scoring.add_argument("--out", metavar="FILE|FOLDER/", help="for the predictions; {time} stands for the run's time")
    _add_output_options(scoring)


def _add_output_options(options: ArgumentParser | _ArgumentGroup) -> None:
    options.add_argument("--partition-by", metavar="A,B", help="columns whose values name the folder's subfolders")
    options.add_argument("--keep", metavar="A,B", help="columns to copy to the output")
    options.add_argument("--explain", type=int, metavar="N", help="add the N terms that move each row the most")
    options.add_argument("--interval", type=float, metavar="LEVEL", help="add lower and upper, such as at 0.95")
    options.add_argument(
        "--interval-for",
        choices=("mean", "observation"),
        help="a confidence interval, or for least squares a prediction interval (default: mean)",
    )


def _add_model_and_data(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file written by --save, or an MLflow model URI")
    parser.add_argument("data", nargs="+", metavar="DATA", help=_DATA_HELP)


def _add_job_options(parser: ArgumentParser, names: Collection[str]) -> None:
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for option in job_options():
        if option.name not in names:
            continue
        form: dict[str, Any] = {"metavar": option.syntax, "action": "append" if option.name in _REPEATED else None}
        if not option.syntax:
            form = {"action": "store_const", "const": not Job.model_fields[option.name].default}
        meaning = option.meaning + (f" (default: {option.default})" if option.default else "")
        groups[option.group].add_argument(flag(option.name), dest=option.name, help=meaning, **form)

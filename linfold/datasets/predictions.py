"""A model's predictions for a table: one row out for each row in, in order and in bounded memory."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine import Partition
from linfold.core.engine.meter import begin_pass
from linfold.core.prediction.explanation import Explainer
from linfold.core.prediction.model import Model
from linfold.core.prediction.rules import Prediction
from linfold.core.types import Array
from linfold.credentials import conceal
from linfold.datasets.encode import to_block
from linfold.datasets.io.folders import Draft, is_folder, replacing_folder
from linfold.datasets.io.source import Batch, Piece, batch_rows
from linfold.datasets.io.table import Table, frame_table
from linfold.datasets.io.writers import Destination, format_of, replacing
from linfold.datasets.prepare import header_notes, unseen_notes
from linfold.datasets.schema.parser import Parser
from linfold.errors import InputError
from linfold.wording import counted, listed

HELD_CELLS = 1 << 21
"""Of output for each thread, about 40 MB as text. A piece that cannot be cut may have twice as many."""


@dataclass(frozen=True)
class Written:
    rows: int
    unseen: dict[str, int]
    """For each column, the rows with a level that training did not have."""
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Predicted:
    columns: Any
    """A record batch, or what an output format has made of it."""
    rows: int
    unseen: Counter[str]
    with_missing: frozenset[str]
    headers: int
    escaped: int = 0

    def __add__(self, other: _Predicted) -> _Predicted:
        """The counts alone."""
        found = self.unseen + other.unseen, self.with_missing | other.with_missing
        return _Predicted(
            None, self.rows + other.rows, *found, self.headers + other.headers, self.escaped + other.escaped
        )


_NOTHING = _Predicted(None, 0, Counter(), frozenset(), 0)


class _Features:
    """A table's batches as blocks."""

    def __init__(self, model: Model, table: Table) -> None:
        encoder = model.encoder
        self.extract = Parser.for_new_rows(encoder.changed(targets=(), weight=None), table.options, keeps_rows=True)
        self.design = model.design

    def __call__(self, batch: Batch) -> Block:
        block = to_block(self.design, (), self.extract(batch), batch.location, batch.start)
        warn_of_unseen(_unseen(self.design, block))
        return block


def _unseen(design: DesignInfo, block: Block) -> Counter[str]:
    columns = zip(design.categorical, () if block.codes is None else block.codes.T, strict=True)
    return +Counter({column.name: int((codes == len(column.levels)).sum()) for column, codes in columns})


def warn_of_unseen(columns: Iterable[str]) -> None:
    warn: Callable[..., None] = warnings.warn
    if "distributed" in sys.modules:  # this may be a worker, whose own warnings nobody sees
        from distributed import warn
    for name in columns:
        warn(f"Column {name!r} has levels unseen in training. Those rows get its mean effect.", UserWarning)


class _Predict:
    def __init__(self, model: Model, table: Table, keep: Sequence[str], project: bool, explain: int | None) -> None:
        if project and model.predictor.projection is None:
            raise InputError("Only a native LDA model has discriminant coordinates. Leave out --project.")
        table.require([*model.encoder.inputs, *keep])
        table.expect([*model.encoder.inputs, *keep], needs_fingerprint=False)
        if spans := [name for name in keep if any(map(pa.types.is_interval, table.types[name]))]:
            raise InputError(f"Column {spans[0]!r} holds intervals, which no output can. Cast it to text with --query.")
        self.model, self.project, self.features = model, project, _Features(model, table)
        self.kept = pa.schema([(name, _common_type(table.types[name])) for name in keep])
        self.explainer = None if explain is None else Explainer(model.predictor, explain)
        results = _results(model, project, _no_rows(model), self.explainer)
        if twice := [name for name, count in Counter([*keep, *results]).items() if count > 1]:
            raise InputError(f"The output would have two columns named {twice[0]!r}. Change --keep.")
        self.schema = pa.schema([*self.kept, *((name, cells.type) for name, cells in results.items())])

    def pieces(self, table: Table) -> list[Piece]:
        return table.scan([*self.model.encoder.inputs, *self.kept.names])

    def __call__(self, batches: Iterable[Batch]) -> Iterator[_Predicted]:
        design = self.model.design
        explained = 3 * len(design.terms) * (self.explainer is not None)
        step = batch_rows(len(self.schema) + max(len(design.dense) - len(self.model.encoder.numbers), 0) + explained)
        for batch in batches:
            values = self.features.extract(batch)
            kept = [batch[field.name].cast(field.type) for field in self.kept]
            for start in range(0, len(batch), step):
                block = to_block(design, (), values[start : start + step], batch.location, batch.start)
                try:
                    results = _results(self.model, self.project, block, self.explainer)
                except InputError:  # its message cites a row, so the file's earlier rows are now worth counting
                    records = batch.rows_before() + batch.start + batch.rows[start : start + step]
                    results = _results(self.model, self.project, replace(block, records=records))
                columns = [*(cells[start : start + step] for cells in kept), *results.values()]
                unseen, headers = _unseen(design, block), 0 if start else batch.headers
                yield _Predicted(
                    pa.record_batch(columns, self.schema), len(block), unseen, values.with_missing, headers
                )


def prediction_columns(model: Model, prediction: Prediction) -> dict[str, pa.Array]:
    targets, (value, probabilities, score) = model.encoder.targets, prediction
    results: dict[str, Array | pa.Array] = {}
    if score is not None:
        results = {"prediction": value, "score": score}
    else:
        for target, cells in zip(targets, value.reshape(len(value), len(targets)).T, strict=True):
            name = "prediction" if len(targets) == 1 else f"prediction_{target.name}"
            results[name] = pa.array(target.labels).take(cells.astype(np.int32)) if target.labels else cells
    if probabilities is not None:
        names = targets[0].labels if len(targets) == 1 else [target.name for target in targets]
        results |= {f"probability_{name}": cells for name, cells in zip(names, probabilities.T, strict=True)}
    return {name: pa.array(cells) for name, cells in results.items()}


def _results(model: Model, project: bool, block: Block, explainer: Explainer | None = None) -> dict[str, pa.Array]:
    predictor = model.predictor
    results = prediction_columns(model, prediction := predictor.predict(block))
    if model.interval is not None:
        ends = model.interval.bounds(predictor, block).T
        results |= {name: pa.array(end, from_pandas=True) for name, end in zip(("lower", "upper"), ends, strict=True)}
    if project:
        results |= {f"projection_{i + 1}": pa.array(cells) for i, cells in enumerate(predictor.project(block).T)}
    if explainer is not None:
        (reasons, contributions), terms = explainer(block, prediction.value), pa.array(explainer.names, pa.string())
        for rank, (reason, contribution) in enumerate(zip(reasons.T, contributions.T, strict=True), 1):
            results[f"reason_{rank}"] = terms.take(pa.array(reason, mask=reason < 0))
            results[f"contribution_{rank}"] = pa.array(contribution, mask=reason < 0)
    return results


def feature_blocks(model: Model, table: Table) -> list[Partition[Block]]:
    """The table's rows as the model's predictor takes them."""
    table.expect(model.encoder.inputs, needs_fingerprint=False)
    return [piece.batches.map(_Features(model, table)) for piece in table.scan(model.encoder.inputs)]


def predict_frame(
    model: Model, frame: Any, keep: Sequence[str] = (), project: bool = False, explain: int | None = None
) -> Any:
    """A pandas frame, which has the index of `frame` if that is one. `frame` may also be a `Table`."""
    table = frame if isinstance(frame, Table) else frame_table(frame)
    predict = _Predict(model, table, keep, project, explain)
    predicted = list(_in_order(predict, table, lambda part: part))
    warn_of_unseen(sum((part.unseen for part in predicted), Counter[str]()))
    results = pa.Table.from_batches([part.columns for part in predicted], predict.schema).to_pandas()
    return results.set_axis(frame.index) if isinstance(frame, type(results)) else results


def prediction_schema(model: Model) -> pa.Schema:
    """The columns that a model adds to its rows."""
    return pa.schema((name, cells.type) for name, cells in _results(model, False, _no_rows(model)).items())


def write_predictions(
    model: Model,
    table: Table,
    out: str | Path,
    keep: Sequence[str] = (),
    project: bool = False,
    partition_by: Sequence[str] = (),
    explain: int | None = None,
) -> Written:
    """Write CSV or Parquet by suffix, or a folder of Parquet. `out` is replaced whole, or not at all."""
    check_out(str(out), partition_by)
    if any(map(Destination.of(str(out)).holds, (*table.files, *table.unread))):
        fault = "holds the input" if is_folder(out) else "is also the input"
        raise InputError(f"{conceal(str(out))} {fault}, which the predictions would replace. Choose another --out.")
    predict = _Predict(model, table, keep, project, explain)
    if copied := [name for name in dict.fromkeys(partition_by) if name not in predict.schema.names]:
        predict = _Predict(model, table, [*keep, *copied], project, explain)
    total = (
        _write_folder(predict, table, str(out), partition_by) if is_folder(out) else _write_file(predict, table, out)
    )
    notes = [*table.notes, *header_notes(total.headers), *unseen_notes(total.unseen)]
    if total.with_missing:
        notes.append(f"Filled missing values of {listed(sorted(total.with_missing))} with the training mean.")
    if total.escaped:
        notes.append(
            f"Put ' before {counted(total.escaped, 'cell')} that a spreadsheet would run; Parquet output needs none."
        )
    return Written(total.rows, dict(total.unseen), tuple(notes))


def check_out(out: str, partition_by: Sequence[str]) -> None:
    if not is_folder(out):
        if partition_by:
            raise InputError("--partition-by needs a folder to write. End --out with a slash.")
        format_of(out)


def _write_file(predict: _Predict, table: Table, out: str | Path) -> _Predicted:
    output, total = format_of(out), _NOTHING
    with replacing(out) as file, output.writer(file, predict.schema) as write:
        for predicted in _in_order(predict, table, partial(_rendered, output.render)):
            write(predicted.columns)
            total += predicted
    return total


def _write_folder(predict: _Predict, table: Table, out: str, keys: Sequence[str]) -> _Predicted:
    """Each task writes its own rows, so that only counts and names come back."""
    with replacing_folder(out, predict.schema, keys) as draft:
        tasks = [piece.batches.map(partial(_numbered, at)) for at, piece in enumerate(predict.pieces(table))]
        parts = engine.each(tasks, partial(_write_part, predict, draft), "predict")
        draft.names.extend(name for names, _ in parts for name in names)
    return sum((total for _, total in parts), _NOTHING)


def _numbered(task: int, batch: Batch) -> tuple[int, Batch]:
    return task, batch


def _write_part(predict: _Predict, draft: Draft, numbered: Iterable[tuple[int, Batch]]) -> tuple[list[str], _Predicted]:
    """Only the batches tell which task this is, since all tasks share one copy of the model."""
    total, names = _NOTHING, []

    def predicted(batches: Iterable[Batch]) -> Iterator[pa.RecordBatch]:
        nonlocal total
        for part in predict(batches):
            total += part
            yield part.columns

    for task, pairs in groupby(numbered, itemgetter(0)):
        names += draft.write(task, predicted(batch for _, batch in pairs))
    return names, total


def _in_order[T](predict: _Predict, table: Table, finish: Callable[[_Predicted], T]) -> Iterator[T]:
    """Pieces whose output fits in memory are predicted side by side. Any other streams here."""
    held_rows = HELD_CELLS // len(predict.schema)
    size = min(table.partition_bytes, held_rows * min(source.row_bytes for source in table.sources))
    pieces = predict.pieces(replace(table, cut_at=size))
    finished = partial(_finished, predict, finish)
    report, done = begin_pass("predict", len(pieces)), 0
    for is_held, run in groupby(pieces, lambda piece: piece.nbytes <= 2 * held_rows * piece.source.row_bytes):
        waiting = list(run)
        longest = max(piece.nbytes / piece.source.row_bytes for piece in waiting)
        # Each wave waits for its slowest task, so small files go many to a wave.
        wave = engine.parallelism() * max(int(held_rows / max(longest, 1)), 1) if is_held else 1
        for start in range(0, len(waiting), wave):
            now = waiting[start : start + wave]
            if is_held:
                yield from chain(*engine.each([piece.batches for piece in now], finished, None))
            else:
                yield from map(finish, predict(now[0].read_here()))
            done += len(now)
            report(done)


def _finished[T](predict: _Predict, finish: Callable[[_Predicted], T], batches: Iterable[Batch]) -> list[T]:
    return list(map(finish, predict(batches)))


def _rendered(render: Callable[[pa.RecordBatch], tuple[Any, int]], predicted: _Predicted) -> _Predicted:
    columns, escaped = render(predicted.columns)
    return replace(predicted, columns=columns, escaped=escaped)


def _no_rows(model: Model) -> Block:
    return Block(np.empty((0, len(model.encoder.design.dense))))


def _common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    schemas = [pa.schema([("", kind.value_type if pa.types.is_dictionary(kind) else kind)]) for kind in kinds]
    try:
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowTypeError:
        return pa.string()
    return pa.string() if pa.types.is_null(kind) else kind

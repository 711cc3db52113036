"""Applies a fitted model to rows: in parallel for data in memory, and lazily for lazy data."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.delayed import delayed

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.engine import Partition
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Classification
from linfold.core.types import Array, Floats
from linfold.estimators.inputs import Features
from linfold.keywords import Keywords

_NO_ROWS = Block(np.empty((0, 0)))


def apply(features: Features, function: Callable[[Block], Array], keywords: Keywords) -> Any:
    """`function` of every block, as one NumPy or Dask array."""
    consume = partial(_joined, function, keywords)
    if features.lengths is None:
        pieces = engine.each(features.partitions, consume, "predict") or [function(_NO_ROWS)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    example = function(_NO_ROWS)
    chunks = delayed_each(features.partitions, consume)
    return joined_lazily(chunks, example, example.shape[1:], features.lengths)


def joined_lazily(chunks: list[Any], example: Any, tail: tuple[int, ...], lengths: Sequence[float] = ()) -> Any:
    """A Dask frame, series or array of delayed chunks like `example`, whose shape past the rows is `tail`."""
    if hasattr(example, "iloc"):
        import dask.dataframe

        return dask.dataframe.from_delayed(chunks, meta=example)
    import dask.array

    sized = zip(chunks, lengths or [np.nan] * len(chunks), strict=True)
    arrays = [dask.array.from_delayed(chunk, (size, *tail), meta=example) for chunk, size in sized]
    return dask.array.concatenate(arrays or [example])


def delayed_each(partitions: Iterable[Partition[Block]], consume: Callable[[Iterable[Block]], Any]) -> list[Any]:
    """The lazy counterpart of `engine.each`."""
    shared = delayed(consume, traverse=False)
    return [delayed(_consumed)(shared, delayed(p.read, traverse=False), *p.inputs) for p in partitions]


def _consumed(consume: Callable[[Iterable[Block]], Any], read: Callable[..., Iterable[Block]], *inputs: Any) -> Any:
    with engine.one_blas_thread():
        return consume(read(*inputs))


def _joined(function: Callable[[Block], Array], keywords: Keywords, blocks: Iterable[Block]) -> Array:
    with keywords.in_errors():  # a lazy prediction fails after `predict` has returned
        pieces = [function(block) for block in blocks] or [function(_NO_ROWS)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def means(predictor: Predictor, is_flat: bool, block: Block) -> Array:
    values = predictor.predict(block, probabilities=False).value
    return values[:, 0] if is_flat else values


def labels(predictor: Predictor, classes: Array, block: Block) -> Array:
    return classes[predictor.predict(block, probabilities=False).value.astype(np.intp, copy=False)]


def probabilities(predictor: Predictor, block: Block) -> Floats:
    shares = predictor.predict(block).probabilities
    assert shares is not None
    return shares


def log_probabilities(predictor: Predictor, block: Block) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(probabilities(predictor, block))


def decisions(predictor: Predictor, block: Block) -> Floats:
    """One score for each class or label; for two classes, that of the second."""
    rule, tiles = predictor.rule, predictor.linear(block)
    if not isinstance(rule, Classification):
        return np.concatenate(list(tiles))
    scores = np.concatenate([rule.scores(tile) for tile in tiles])
    if rule.is_binary:
        return scores[:, 1]
    return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores


def distances(predictor: Predictor, sign: float, shift: float, block: Block) -> Floats:
    squared = predictor.predict(block).score
    assert squared is not None
    return sign * squared - shift

"""Times SMOTE's approximate search for neighbours beside faiss's HNSW, and on ten times the rows."""

import argparse
import time
from collections.abc import Callable

import numpy as np
from sklearn.neighbors import NearestNeighbors

from benchmarks.data import synthetic
from linfold.core import engine
from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.recipe import Rebalance
from linfold.core.sampling.comparison import Distance
from linfold.core.sampling.neighbours import Chunks, with_positions
from linfold.core.sampling.search import Search, chunk_share

COLUMNS, NEIGHBOURS, CHECKED_ROWS, GROWTH = 30, 5, 1000, 10


def ours(x: np.ndarray) -> np.ndarray:
    settings = Rebalance("smote", neighbor_search="approximate")
    rows = with_positions(Rows.of(Block(x), DesignInfo(number_terms(map(str, range(COLUMNS))))))
    chunks = Chunks.of(rows, np.ones(rows.counts.shape, bool), chunk_share(settings, NEIGHBOURS)).cached()
    search = Search.of(chunks, chunks, Distance(x.mean(axis=0), np.ones(COLUMNS), 1, ()), NEIGHBOURS, settings, seed=0)
    return np.vstack([search.nearest(chunk, index).rows for index, chunk in enumerate(chunks)])


def hnsw(x: np.ndarray) -> np.ndarray:
    import faiss

    index, x = faiss.IndexHNSWFlat(COLUMNS, 32), x.astype(np.float32)
    index.add(x)
    return index.search(x, NEIGHBOURS + 1)[1]  # each row finds itself too


def recall(x: np.ndarray, found: np.ndarray) -> float:
    checked = np.random.default_rng(0).choice(len(x), CHECKED_ROWS, replace=False)
    true = NearestNeighbors(n_neighbors=NEIGHBOURS + 1, algorithm="brute").fit(x).kneighbors(x[checked])[1][:, 1:]
    return float((true[:, :, None] == found[checked, None]).any(axis=2).mean())


def row(name: str, search: Callable[[np.ndarray], np.ndarray], x: np.ndarray, base: float | None = None) -> float:
    start, processor = time.perf_counter(), time.process_time()
    found = search(x)
    seconds, processor = time.perf_counter() - start, time.process_time() - processor
    ratio = f"{seconds / base:.1f}×" if base else ""
    print(f"| {name} | {len(x):,} | {seconds:.1f} | {processor:.1f} | {ratio} | {recall(x, found):.1%} |", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neighbours", description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000, help="(default: 400000)")
    parser.add_argument("--growth-from", type=int, default=200_000, help="rows (default: 200000)")
    parser.add_argument("--memory-limit", default="512MB", help="for the growth (default: 512MB)")
    parser.add_argument("--alone", action="store_true", help="time linfold only")
    options = parser.parse_args()
    x, _ = synthetic(max(options.rows, options.growth_from * GROWTH), COLUMNS)
    ours(x[:40_000])  # compiles

    print(f"The {NEIGHBOURS} neighbours of every row, in {COLUMNS} columns. Recall is on {CHECKED_ROWS:,} rows.\n")
    print("| Search | Rows | Wall (s) | Processor (s) | Ratio to the row above | Recall |\n|---|--:|--:|--:|--:|--:|")
    base = row("linfold", ours, x[: options.rows])
    if not options.alone:
        row("faiss HNSW, 32 links", hnsw, x[: options.rows], base)
    with engine.limits(options.memory_limit):
        name = f"linfold, within {options.memory_limit}"
        base = row(name, ours, x[: options.growth_from])
        row(name, ours, x[: options.growth_from * GROWTH], base)


if __name__ == "__main__":
    main()

"""Reads a job's values however they are spelled: on the command line, in TOML or in Python."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in next(csv.reader([value], skipinitialspace=True), [])]
    return as_list(value)


def split_pairs(value: Any) -> Any:
    """A table from `KEY=VALUE` texts."""
    if isinstance(value, Mapping):
        return {as_label(key): item for key, item in value.items()}
    pairs = [str(text).rpartition("=") for text in split_commas(value)]
    if not all(key for key, _, _ in pairs):
        raise ValueError("expected LABEL=NUMBER,...")
    return {key.strip(): item for key, _, item in pairs}


def split_orders(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    pairs = [str(text).partition("=") for text in as_list(value)]
    if not all(levels for _, _, levels in pairs):
        raise ValueError("expected COLUMN=LOWEST,...,HIGHEST")
    return {column.strip(): levels for column, _, levels in pairs}


def as_label(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value

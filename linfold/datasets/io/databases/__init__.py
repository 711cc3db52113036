"""PostgreSQL, SQLite and DuckDB, by URL."""

import re


def is_database(location: str) -> bool:
    return bool(re.match(r"(postgres(ql)?|sqlite|duckdb)(\+\w+)?://", location))

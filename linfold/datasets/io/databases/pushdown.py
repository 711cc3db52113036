"""The part of a condition that a database may apply itself. The rows that it sends are still filtered."""

import re

import pyarrow as pa
from sqlglot import exp

from linfold.datasets.cells.text import is_text
from linfold.datasets.io.where.condition import RANGES, conjuncts, is_moment, parse


def pushed_down(where: str, schema: pa.Schema) -> str:
    """A WHERE clause, or nothing."""
    clauses = [node for node in conjuncts(parse(where)) if _means_the_same(node, schema)]
    for clause in (clause for clause in clauses if is_text(schema.field(clause.this.name).type)):
        clause.set("this", exp.cast(clause.this, "text"))  # an enum would refuse a value that it lacks
    return f" WHERE {exp.and_(*clauses).sql('postgres', identify=True, comments=False)}" if clauses else ""


def _means_the_same(node: exp.Expr, schema: pa.Schema) -> bool:
    """Databases differ in how they order text, round and divide, but not in these comparisons with constants."""
    if not isinstance(node, (*RANGES, exp.EQ, exp.Between, exp.In)) or not isinstance(node.this, exp.Column):
        return False
    if schema.get_field_index(node.this.name) < 0:
        return False
    field = schema.field(node.this.name)
    values = [value for value in node.iter_expressions() if value is not node.this]
    if pa.types.is_integer(field.type) or pa.types.is_float64(field.type):
        return not field.metadata and all(value.is_number for value in values)
    if pa.types.is_date(field.type) or pa.types.is_timestamp(field.type):
        return all(_is_plain_date(value.this if is_moment(value) else value, is_moment(value)) for value in values)
    is_equality = isinstance(node, exp.EQ | exp.In)
    return is_text(field.type) and is_equality and all(v.is_string and "\\" not in v.name for v in values)


def _is_plain_date(node: exp.Expr, is_typed: bool) -> bool:
    return node.is_string and (is_typed or bool(re.fullmatch(r"\d{4}-\d\d-\d\d", node.name)))

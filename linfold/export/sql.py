"""A model's graph as one SELECT. A value that is used twice becomes a column of an earlier step, computed once."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from itertools import batched
from math import inf, isnan
from typing import Any, NamedTuple

import sqlglot
from sqlglot import Dialect, ErrorLevel, exp
from sqlglot.dialects.dialect import Dialects, NormalizationStrategy
from sqlglot.errors import UnsupportedError

from linfold.core.design.symbolic import CONDITIONS, INPUTS, Node, any_of, choose, in_order
from linfold.datasets.cells.text import NUMBER_MARKERS
from linfold.errors import InputError
from linfold.export.graph import Graph

LONGEST_CASE = 1_000
"""A table with more entries is joined, so that a row's time does not grow with them."""
_SPACES = "\u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_PADDING = f"(\\s|{'|'.join(_SPACES)})+"
_AS_TEXT = "TRIM(CAST(:cell AS TEXT))"
_TIME = rf"""CAST(CASE
    WHEN {_AS_TEXT} IN (:markers) THEN NULL
    WHEN {_AS_TEXT} LIKE '%:%' AND {_AS_TEXT} NOT LIKE '____-%'
        THEN EXTRACT(EPOCH FROM CAST('1970-01-01 ' || {_AS_TEXT} AS TIMESTAMP))
    WHEN {_AS_TEXT} LIKE '%:%+%' OR {_AS_TEXT} LIKE '%:%-%' THEN EXTRACT(EPOCH FROM CAST({_AS_TEXT} AS TIMESTAMPTZ))
    ELSE EXTRACT(EPOCH FROM CAST({_AS_TEXT} AS TIMESTAMP)) END AS DOUBLE PRECISION)"""
_FRACTION = "CASE WHEN SUBSTR(:cell, 20, 1) = '.' THEN CAST(SUBSTR(:cell, 20) AS REAL) ELSE 0 END"


class Database(NamedTuple):
    """What sqlglot cannot know of one. The first three are in its dialect, and read a `:cell` as `INPUTS` says.

    As text, a float has the spelling that `predict` gives it: 7.0 is '7', and NaN is empty.
    """

    number: str = "CAST(:cell AS DOUBLE)"
    seconds: str | None = None
    text: str = "COALESCE(TRIM(CAST(:cell AS VARCHAR)), '')"
    inlines: bool = False
    """It would copy a step's expression into every use, unless the step has an OFFSET."""
    most_columns: int | None = None
    infinity: str = "NULL"
    name_bytes: int | None = None
    """It cuts a longer name short."""


DATABASES = {
    "duckdb": Database(
        number=f"""NULLIF(COALESCE(TRY_CAST(:cell AS DOUBLE),
            CASE WHEN :cell IS NULL OR {_AS_TEXT} IN (:markers) THEN 'NaN'
            ELSE CASE LOWER({_AS_TEXT}) WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE 'Infinity' END
            END::DOUBLE), 'NaN'::DOUBLE)""",
        seconds=_TIME.replace("EXTRACT(EPOCH FROM ", "EPOCH("),
        text=f"""COALESCE(CASE WHEN TYPEOF(:cell) IN ('DOUBLE', 'FLOAT')
            THEN REGEXP_REPLACE(CAST(:cell AS TEXT), '[.]0$|^-?nan$', '')
            ELSE TRIM(CAST(:cell AS TEXT), CHR(9) || CHR(10) || CHR(13) || ' {_SPACES}') END, '')""",
        infinity="'Infinity'::DOUBLE",
    ),
    # Only text can be cast from every type. A pattern, unlike TRIM, is safe in a database that holds plain bytes.
    "postgres": Database(
        number=f"""CASE WHEN {_AS_TEXT} IN (:markers) THEN NULL
            WHEN {_AS_TEXT} IN ('true', 'True', 'TRUE') THEN 1 WHEN {_AS_TEXT} IN ('false', 'False', 'FALSE') THEN 0
            WHEN PG_TYPEOF(:cell) = PG_TYPEOF(CAST(0 AS REAL)) THEN CAST({_AS_TEXT} AS REAL)
            ELSE CAST({_AS_TEXT} AS DOUBLE PRECISION) END""",
        seconds=_TIME,
        text=f"""CASE WHEN CAST(:cell AS TEXT) = 'NaN'
            AND PG_TYPEOF(:cell) IN (PG_TYPEOF(CAST(0 AS REAL)), PG_TYPEOF(CAST(0 AS DOUBLE PRECISION))) THEN ''
            ELSE COALESCE(REGEXP_REPLACE(CAST(:cell AS TEXT), '^{_PADDING}|{_PADDING}$', '', 'g'), '') END""",
        inlines=True,
        most_columns=1600,
        infinity="CAST('Infinity' AS DOUBLE PRECISION)",
        name_bytes=63,
    ),
    # Its CAST takes any word for 0, and its times end at milliseconds.
    "sqlite": Database(
        number="""CASE WHEN CAST(:cell AS REAL) = :cell THEN CAST(:cell AS REAL)
            WHEN COALESCE(TRIM(:cell), '') IN (:markers) THEN NULL
            WHEN LOWER(:cell) IN ('true', 'false') THEN 1.0 * (LOWER(:cell) = 'true') ELSE 9e999 END""",
        seconds=f"""CASE WHEN COALESCE(TRIM(:cell), '') IN (:markers) THEN NULL
            WHEN :cell LIKE '__:%' THEN COALESCE(UNIXEPOCH('1970-01-01 ' || :cell, 'subsec'), 9e999)
            WHEN :cell LIKE '____-%' THEN
                COALESCE(ROUND(UNIXEPOCH(:cell, 'subsec') - {_FRACTION}) + {_FRACTION}, 9e999)
            ELSE 9e999 END""",
        text=f"""COALESCE(CASE WHEN TYPEOF(:cell) = 'real' AND :cell = CAST(:cell AS INTEGER)
            THEN CAST(CAST(:cell AS INTEGER) AS TEXT)
            ELSE TRIM(CAST(:cell AS TEXT), CHAR(9, 10, 13) || ' {_SPACES}') END, '') COLLATE BINARY""",
        inlines=True,
        most_columns=2000,
        infinity="9e999",
    ),
    # These two would otherwise match levels whatever their case.
    "mysql": Database(text="COALESCE(TRIM(CAST(:cell AS CHAR CHARACTER SET utf8mb4)), '') COLLATE utf8mb4_bin"),
    "tsql": Database(
        number="CAST(:cell AS FLOAT)",
        text="COALESCE(TRIM(CAST(:cell AS NVARCHAR(4000))), '') COLLATE Latin1_General_BIN2",
    ),
}
_RESPELLED = "TRIM(:cell, '0123456789.+-eE') = '' AND (TRIM(:cell, '0123456789') <> '' OR :cell LIKE '0_%')"

_OPERATORS: dict[str, type[exp.Expr]] = {
    "add": exp.Add,
    "subtract": exp.Sub,
    "multiply": exp.Mul,
    "divide": exp.Div,
    "less": exp.LT,
    "less_equal": exp.LTE,
    "equal": exp.EQ,
    "and": exp.And,
    "or": exp.Or,
}
_FUNCTIONS: dict[str, type[exp.Expr]] = {
    "log": exp.Ln,
    "exp": exp.Exp,
    "sqrt": exp.Sqrt,
    "abs": exp.Abs,
    "floor": exp.Floor,
    "power": exp.Pow,
    "min": exp.Least,
    "max": exp.Greatest,
}


def to_sql(graph: Graph, dialect: str = "duckdb", table: str = "data", keep: Sequence[str] = ()) -> str:
    """A row that `predict` would refuse gets NULL in every output."""
    dialect = {"postgresql": "postgres"}.get(dialect.lower(), dialect.lower())
    if dialect not in (known := sorted(filter(None, (one.value for one in Dialects)))):
        raise InputError(f"--dialect {dialect!r} is unknown. Choose one of {', '.join(known)}.")
    if twice := [name for name, count in Counter([*keep, *graph.outputs]).items() if count > 1]:
        raise InputError(f"The output would have two columns named {twice[0]!r}. Change --keep.")
    _check_names([*(node.data for node in graph.inputs), *keep], dialect, is_output=False)
    _check_names([*keep, *graph.outputs], dialect, is_output=True)
    query = _Query(graph, dialect, keep).select(_table(table))
    try:
        text = Dialect.get_or_raise(dialect).generate(
            query, copy=False, pretty=True, max_text_width=120, unsupported_level=ErrorLevel.RAISE
        )
    except UnsupportedError as error:
        raise InputError(f"The {dialect} dialect cannot express this model: {error}") from None
    if "\0" in text:
        raise InputError("SQL cannot hold the NUL character, which a name or a level of this model has.")
    return text + "\n"


def _check_names(names: Iterable[str], dialect: str, is_output: bool) -> None:
    """Two columns that the database takes for one would silently get the same values. Outputs may differ in case."""
    limit, seen = DATABASES.get(dialect, Database()).name_bytes, dict[bytes, str]()
    ignores_case = Dialect.get_or_raise(dialect).normalization_strategy is NormalizationStrategy.CASE_INSENSITIVE
    for name in names:
        key = (name.encode().lower() if ignores_case and not is_output else name.encode())[:limit]
        if (other := seen.setdefault(key, name)) != name:
            reason = f"keeps {limit} bytes of a name" if limit else "ignores the case of names"
            raise InputError(
                f"{dialect} {reason}, so it cannot tell column {other!r} from {name!r}. Rename one, and train again."
            )


def _table(name: str) -> exp.Table:
    """Dots set a schema and a catalog apart, except within double quotes."""
    parts = next(csv.reader([name.replace("\n", " ")], delimiter="."))
    if not (1 <= len(parts) <= 3 and all(parts)):
        raise InputError(f"--from takes a table's name, as in orders or sales.orders, not {name!r}.")
    quoted = (exp.to_identifier(part, quoted=True) for part in reversed(parts))
    return exp.Table(**dict(zip(("this", "db", "catalog"), quoted, strict=False)))


class _Query:
    def __init__(self, graph: Graph, dialect: str, keep: Sequence[str]) -> None:
        self.graph, self.dialect, self.database = graph, dialect, DATABASES.get(dialect, Database())
        self.refused = choose(any_of(graph.refusals.values()), 1, 0)
        self.kept = {name: Node("kept", data=name) for name in keep}
        results = [*self.kept.values(), *graph.outputs.values(), self.refused]
        _fuse(in_order(results))
        nodes = in_order(results)
        self.has_joins = any(map(_is_joined, nodes))
        self.position = Node("position")
        """Joins may reorder the rows, which are put back as they came."""
        self.uses = Counter([*results, self.refused, *(part for node in nodes for part in node.arguments)])
        # A binary search repeats its argument, and a join needs it at hand.
        self.uses.update(n.arguments[0] for n in nodes if _is_joined(n) or n.operation in ("take", "band"))
        self.steps: dict[Node, int] = {self.position: 0} if self.has_joins else {}
        """The step that computes each node that is a column."""
        ready: dict[Node, int] = {}
        for node in nodes:
            ready[node] = max((ready[part] + (part in self.steps) for part in node.arguments), default=0)
            is_shared = self.uses[node] > 1 and node.operation != "constant" and not self._is_cheap(node)
            if is_shared or _is_joined(node) or node.operation in (*INPUTS, "kept"):
                self.steps[node] = ready[node]
        self.names = {node: f"v{number}" for number, node in enumerate(self.steps, 1)}
        self.needed: dict[Node, None] = {}
        """What the step in hand takes from the one before."""

    def _is_cheap(self, node: Node) -> bool:
        return node.operation in CONDITIONS and all(p in self.steps or not p.arguments for p in node.arguments)

    def select(self, table: exp.Table) -> exp.Select:
        """The steps are written from the last to the first, so that each knows which columns to pass on."""
        columns = [exp.alias_(self._use(node), name, quoted=True) for name, node in self.kept.items()]
        for name, node in self.graph.outputs.items():
            value = _double(self._use(node)) if node.operation == "constant" else self._use(node)
            value = _case([(self._use(self.refused).eq(0), value)])
            columns.append(exp.alias_(value, name, quoted=True, copy=False))
        last = max(self.steps.values())
        query = exp.Select(expressions=columns).from_(_step(last), copy=False)
        if self.has_joins:
            query.order_by(self._use(self.position), copy=False)
        steps = [self._select_step(step, table) for step in range(last, -1, -1)]
        for step, select in enumerate(reversed(steps)):
            query.with_(_step(step), select, copy=False)
        return query

    def _select_step(self, step: int, table: exp.Table) -> exp.Select:
        wanted, self.needed = sorted(self.needed, key=lambda node: node.serial), {}
        if (limit := self.database.most_columns) and len(wanted) > limit:
            raise InputError(
                f"This model needs {len(wanted):,} columns at once, and {self.dialect} allows {limit:,}. "
                "Export it for duckdb, or as ONNX."
            )
        columns: list[exp.Expr] = []
        joined: dict[tuple[Node, Any], list[Node]] = defaultdict(list)
        for node in wanted:
            if self.steps[node] < step:
                self.needed[node] = None
                columns.append(exp.column(self.names[node]))
                continue
            if _is_joined(node):
                alike = joined[node.arguments[0], _keys(node)]
                alike.append(node)
                value = self._joined_value(node, alike[0])
            else:
                value = self._written(node)
            if node.operation in CONDITIONS:  # which not every database can store
                value = _case([(value, _literal(1)), (exp.Not(this=exp.Paren(this=value.copy())), _literal(0))])
            columns.append(exp.alias_(value, self.names[node], copy=False))
        source = _step(step - 1) if step else exp.alias_(table, "raw_rows", table=True)
        select = exp.Select(expressions=columns).from_(source, copy=False)
        for (key, keys), nodes in joined.items():
            select.append("joins", self._join(key, keys, nodes))
        return select.offset(0, copy=False) if self.database.inlines else select

    def _joined_value(self, node: Node, first: Node) -> exp.Expr:
        value: exp.Expr = exp.column(f"{self.names[node]}_entry")
        if node.operation == "lookup":
            is_absent = exp.column(f"{self.names[first]}_key").is_(exp.Null())
            value = _case([(is_absent, _literal(node.data[1]))], value)
        return _double(value)

    def _join(self, key: Node, keys: Sequence[Any], nodes: list[Node]) -> exp.Join:
        name = self.names[nodes[0]]
        entries = (node.data[0].values() if node.operation == "lookup" else node.data.tolist() for node in nodes)
        rows = zip(keys, *entries, strict=True)
        names = [f"{name}_key", *(f"{self.names[node]}_entry" for node in nodes)]
        tuples = [exp.Tuple(expressions=list(map(_literal, row))) for row in rows]
        alias = exp.TableAlias(this=exp.to_identifier(f"{name}_table"))
        source: exp.Expr = exp.Values(expressions=tuples)
        if self.dialect == "sqlite":  # whose VALUES names its own columns
            cells: list[exp.Expr] = [exp.column(f"column{at + 1}") for at in range(len(names))]
            cells[0] = exp.cast(cells[0], "text" if isinstance(keys[0], str) else "double")  # or it builds no index
            renamed = list(map(exp.alias_, cells, names))
            # It takes a list of over 32,767 rows for a short one, and would scan it for every row.
            lists = (
                exp.Subquery(this=exp.Values(expressions=list(part))) for part in batched(tuples, 20_000, strict=False)
            )
            parts: list[exp.Query] = [exp.select("*").from_(part, copy=False) for part in lists]
            whole = reduce(lambda a, b: exp.Union(this=a, expression=b, distinct=False), parts)
            inner = exp.Select(expressions=renamed).from_(exp.Subquery(this=whole), copy=False)
            source = exp.Subquery(this=inner.offset(0, copy=False))
        else:
            alias.set("columns", list(map(exp.to_identifier, names)))
        source.set("alias", alias)
        return exp.Join(this=source, side="LEFT", on=self._use(key).eq(exp.column(names[0])))

    def _use(self, node: Node) -> exp.Expr:
        if node not in self.steps:
            return self._written(node)
        self.needed[node] = None
        column = exp.column(self.names[node])
        return column.eq(1) if node.operation in CONDITIONS else column

    def _written(self, node: Node) -> exp.Expr:
        operation, arguments, data = node.operation, node.arguments, node.data
        match operation:
            case "constant":
                return _parsed(self.database.infinity, self.dialect).copy() if data == inf else _literal(data)
            case "position":
                return exp.Window(this=exp.RowNumber(), over="OVER")
            case "kept":
                return _cell(data)
            case "number" | "seconds" | "text":
                return self._input(operation, data)
            case "lookup":
                cases = [(_literal(level), _literal(entry)) for level, entry in data[0].items()]
                return _double(_case(cases, _literal(data[1]), self._use(arguments[0])))
            case "take":
                return _double(self._search(arguments[0], range(1, len(data)), data.tolist()))
            case "band":
                return _double(self._search(arguments[0], data, range(len(data) + 1)))
            case "label":
                return _case([(_literal(k), _label(one)) for k, one in enumerate(data)], None, self._use(arguments[0]))
        parts = list(map(self._use, arguments))
        match operation:
            case "choose":
                case = _case(zip(parts[:-1:2], parts[1::2], strict=True), parts[-1])
                is_typed = any(value.operation != "constant" for value in (*arguments[1::2], arguments[-1]))
                return case if is_typed else _double(case)
            case "not":
                return exp.Not(this=_enclosed(parts[0]))
            case "is_missing":
                return exp.Is(this=_enclosed(parts[0]), expression=exp.Null())
            case "is_respelled_number":
                return _filled(_RESPELLED, "duckdb", parts[0], ())
            case "min" | "max":
                return _FUNCTIONS[operation](this=parts[0], expressions=parts[1:], ignore_nulls=self._ignores_nulls)
            case "divide":  # every number here is a double already
                return exp.Div(this=_enclosed(parts[0]), expression=_enclosed(parts[1]), typed=self._divides_by_type)
        if operation in _FUNCTIONS:
            return _FUNCTIONS[operation](**dict(zip(("this", "expression"), parts, strict=False)))
        kind = _OPERATORS[operation]
        left = parts[0] if isinstance(parts[0], kind) else _enclosed(parts[0])
        return kind(this=left, expression=_enclosed(parts[1]))

    @property
    def _ignores_nulls(self) -> bool:
        """The dialect's own way, which needs no emulation. No result depends on it."""
        return bool(Dialect.get_or_raise(self.dialect).LEAST_GREATEST_IGNORES_NULLS) and self.dialect != "sqlite"

    @property
    def _divides_by_type(self) -> bool:
        return bool(Dialect.get_or_raise(self.dialect).TYPED_DIVISION)

    def _input(self, kind: str, column: str) -> exp.Expr:
        if (template := getattr(self.database, kind)) is None:
            able = ", ".join(name for name, database in DATABASES.items() if database.seconds)
            raise InputError(f"Column {column!r} holds times, which only the SQL for {able} can read.")
        markers = ["", *(marker for marker in NUMBER_MARKERS if marker[0] != "."), ".", *self.graph.na_values]
        dialect = "duckdb" if template == getattr(Database(), kind) else self.dialect
        return _filled(template, dialect, _cell(column), markers + ["NaT"] * (kind == "seconds"))

    def _search(self, key: Node, cuts: Sequence[float], values: Sequence[float]) -> exp.Expr:
        """The value of the band between the cuts that `key` is in."""
        if len(cuts) > 8:
            half = len(cuts) // 2
            below = self._search(key, cuts[:half], values[: half + 1])
            above = self._search(key, cuts[half + 1 :], values[half + 1 :])
            return _case([(self._use(key) < _literal(cuts[half]), below)], above)
        cases = [(self._use(key) < _literal(cut), _literal(value)) for cut, value in zip(cuts, values, strict=False)]
        return _case(cases, _literal(values[-1]))


def _fuse(nodes: list[Node]) -> None:
    """Where a level's slot serves only to find its effects, one CASE or join gives those instead."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for part in node.arguments:
            users[part].append(node)
    for slot, takes in users.items():
        is_for_effects = slot.operation == "lookup" and all(take.operation == "take" for take in takes)
        for take in takes if is_for_effects and (len(takes) == 1 or _is_joined(slot)) else ():
            (table, default), effects = slot.data, take.data.tolist()
            take.operation, take.arguments = "lookup", slot.arguments
            take.data = {level: effects[int(at)] for level, at in table.items()}, effects[int(default)]


def _keys(node: Node) -> Sequence[Any]:
    return tuple(node.data[0]) if node.operation == "lookup" else range(len(node.data))


def _is_joined(node: Node) -> bool:
    table = node.data[0] if node.operation == "lookup" else node.data if node.operation == "take" else ()
    return len(table) > LONGEST_CASE


def _step(step: int) -> str:
    return f"linfold_step_{step + 1}"


def _cell(column: str) -> exp.Expr:
    """With its table, or SQLite would take an unknown name for a string."""
    return exp.Column(this=exp.to_identifier(column, quoted=True), table=exp.to_identifier("raw_rows"))


@cache
def _parsed(template: str, dialect: str) -> exp.Expr:
    return sqlglot.parse_one(template.replace(":cell", "cell").replace(":markers", "markers"), dialect=dialect)


def _filled(template: str, dialect: str, cell: exp.Expr, markers: Sequence[str]) -> exp.Expr:
    filled = _parsed(template, dialect).copy()
    for column in list(filled.find_all(exp.Column)):
        if column.name == "cell":
            column.replace(cell.copy())
        elif column.name == "markers" and column.parent:
            column.parent.set("expressions", list(map(_literal, markers)))
    return filled


def _case(
    cases: Iterable[tuple[exp.Expr, exp.Expr]], default: exp.Expr | None = None, key: exp.Expr | None = None
) -> exp.Expr:
    return exp.Case(this=key, ifs=[exp.If(this=test, true=value) for test, value in cases], default=default)


def _literal(value: str | float) -> exp.Expr:
    """The exponent makes a number a double, where it would be a decimal of limited scale."""
    if isinstance(value, str):
        return exp.Literal(this=value, is_string=True)
    if isnan(value):
        return exp.Null()
    text = str(int(value)) if abs(value) < 1e9 and value == int(value) else repr(float(value))
    return exp.Literal(this=text + "e0" * ("." in text and "e" not in text), is_string=False)


def _label(value: Any) -> exp.Expr:
    return _double(_literal(value)) if isinstance(value, float) else exp.convert(value)


def _double(value: exp.Expr) -> exp.Expr:
    return exp.Cast(this=value, to=exp.DataType(this=exp.DType.DOUBLE))


def _enclosed(value: exp.Expr) -> exp.Expr:
    return exp.Paren(this=value) if isinstance(value, exp.Binary | exp.Not) else value

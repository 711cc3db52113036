"""The pass that profiles a table. For text it is also the one parse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from linfold.core import engine
from linfold.core.design.encoder import Encoder
from linfold.core.engine import Partition
from linfold.core.storage.cache import Codec, FileSpan, SummaryCache, digest
from linfold.datasets.io.source import Source
from linfold.datasets.io.table import Table
from linfold.datasets.schema.parser import ParsedRows, Parser
from linfold.datasets.schema.profile import Profile, profile_partition
from linfold.errors import InputError

MANY_FILES, SMALL_FILE_BYTES = 32, 1 << 20
_CODEC = Codec("profile", Profile.pack, Profile.unpack)


@dataclass(frozen=True, eq=False)
class ProfiledTable:
    """A table's values, ready to read again, and their profile."""

    table: Table
    parser: Parser
    profile: Profile
    sources: tuple[Source, ...]
    """Of each partition."""
    kept: tuple[Partition[ParsedRows], ...] | None
    cache: SummaryCache
    files: Sequence[FileSpan]
    """Keyed by all that decides which values are read."""

    def values(self, numbers: frozenset[str] | None = None) -> Sequence[Partition[ParsedRows]]:
        """Partitions with at least these `numbers` (by default all)."""
        if self.kept is not None:
            return self.kept
        if (
            numbers is not None and self.parser.encoder.missing == "drop"
        ):  # their missing values decide which rows there are
            numbers |= {column.name for column in self.parser.encoder.numbers} - self.parser.unprofiled
        parser = self.parser if numbers is None else self.parser.only(numbers)
        return [piece.batches.map(parser) for piece in self.table.scan(parser.columns)]


class NoTargetError(InputError):
    """There are rows, but none has a value of the target."""


def profile_table(
    table: Table, parser: Parser, thorough: bool, cache: SummaryCache | None = None, **term_options: object
) -> ProfiledTable:
    table.require(parser.columns)
    table.expect(parser.scanned)
    cache = cache or SummaryCache()
    spans = partial(_file_spans, table, cache, term_options)
    numbers = frozenset(column.name for column in parser.encoder.numbers)
    # Incremental state is keyed by the way of reading, which must not change as a folder grows.
    if any(source.is_costly for source in table.sources) or (_has_small_files(table) and not cache.is_incremental):
        partitions, sources = _kept(table, parser, cache, spans)
        kept: tuple[Partition[ParsedRows], ...] | None = partitions
    else:
        kept, wanted = None, numbers
        if not (thorough or parser.na_values or parser.encoder.expressions):
            # Only a plain column of numbers is left unread, since a NaN is all that it can hide.
            plain = {c.name for c in parser.encoder.numbers if not c.order and table.is_numeric(c.name)}
            wanted = numbers - plain.difference(*(source.incomplete() for source in table.sources))
        reader = parser.only(wanted)
        pieces = table.scan(reader.scanned)
        partitions, sources = tuple(piece.batches.map(reader) for piece in pieces), [p.source for p in pieces]
        parser = replace(parser, unprofiled=numbers - wanted)
    profiles = [partition.then(profile_partition) for partition in partitions]
    profile = cache.fold(_CODEC, spans(parser, sources), profiles) if profiles else Profile()
    if not profile.total.kept:
        is_unlabelled = profile.unlabelled and not profile.incomplete
        raise (NoTargetError if is_unlabelled else InputError)(_why_no_rows(table, profile))
    parser = replace(parser, identifiers=())
    return ProfiledTable(table, parser, profile, tuple(sources), kept, cache, spans(parser, sources))


def _has_small_files(table: Table) -> bool:
    """So many and so small that opening them takes longer than decoding them."""
    count = len(table.sources)
    return count >= MANY_FILES and sum(source.nbytes for source in table.sources) < count * SMALL_FILE_BYTES


def _file_spans(
    table: Table, cache: SummaryCache, term_options: dict[str, object], parser: Parser, sources: Sequence[Source]
) -> list[FileSpan]:
    """Given the source of each partition."""
    columns = (parser.encoder, parser.group, parser.time, *parser.clusters) if cache.is_on else (Encoder(),)
    encoder, *others = (c and c.model_dump(mode="json", exclude_defaults=True, exclude={"dialect"}) for c in columns)
    described = [{**(encoder or {}), **term_options}, *others]
    key = digest([described, parser.na_values, sorted(parser.unprofiled), *parser.identifiers])
    runs = [[*run] for _, run in groupby(range(len(sources)), lambda at: cache.is_incremental and sources[at])]
    version = partial(table.version, by_file=cache.is_incremental)
    return [FileSpan(slice(run[0], run[-1] + 1), version(sources[run[0]]), key) for run in runs]


def _kept(
    table: Table, parser: Parser, cache: SummaryCache, spans: Callable[..., list[FileSpan]]
) -> tuple[tuple[Partition[ParsedRows], ...], list[Source]]:
    pieces = table.scan(parser.scanned)
    is_shared = len(pieces) >= engine.parallelism() or all(piece.is_bounded for piece in pieces)
    if is_shared or cache.is_incremental or engine.cluster() is not None:
        sources, values = [p.source for p in pieces], [p.batches.map(parser) for p in pieces]
        # This run may never need a file that has a profile, and a cluster would read it at once.
        files = spans(parser, sources) if cache.is_incremental else ()
        known = {sources[file.partitions.start] for file in files if cache.has(_CODEC.kind, file)}
        fresh = iter(engine.cache([p for p, source in zip(values, sources, strict=True) if source not in known]))
        return tuple(p if s in known else next(fresh) for p, s in zip(values, sources, strict=True)), sources
    # A compressed file is read in one go, but later passes can share its batches among the threads.
    held = [(p, piece.source) for piece in pieces for p in engine.keep(map(parser, piece.read_here()))]
    return tuple(partition for partition, _ in held), [source for _, source in held]


def _why_no_rows(table: Table, profile: Profile) -> str:
    location = table.sources[0].location if len(table.sources) == 1 else "the data"
    if profile.incomplete:
        return f"Every row of {location} has a missing value. Drop the emptiest columns, or use --missing impute."
    if profile.unlabelled:
        return f"No row of {location} has a target. Check --target and --na-values."
    return table.no_rows(location)

"""HTML and Markdown in which every string is text, unless this module made it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup, escape

TALL_ROWS = 12
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """Underscores in an attribute's name become hyphens, or vanish at its end, as in `class_`."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items() if value
    )
    return Markup(f"<{name}{given}>{Markup().join(children)}</{name}>")


def as_markdown(text: str) -> str:
    """On one line, with nothing left that could start emphasis, a link, a cell or a tag."""
    return _PUNCTUATION.sub(r"\\\g<0>", " ".join(text.split()))


def number(value: float | None, digits: int = 4) -> str:
    if value is None or math.isnan(value):
        return ""
    is_whole = abs(value) < 1e9 and (value == round(value) or abs(value) >= 10 ** (digits - 1))
    return (f"{round(value):,}" if is_whole else f"{value:#.{digits}g}".removesuffix(".")).replace("-", "−")


def name(text: object) -> Markup:
    """A user's column or label. A long one is cut short, and shown whole under the pointer."""
    return tag("span", str(text), class_="name", title=str(text))


@dataclass(frozen=True)
class ReportTable:
    """A cell is a number, text or, for HTML only, markup."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]

    def html(self, style: str = "") -> Markup:
        head = tag("tr", *(tag("th", title) for title in self.header))
        body = (tag("tr", *(tag("td", _shown(cell)) for cell in row)) for row in self.rows)
        return tag("table", tag("thead", head), tag("tbody", *body), class_=style)

    def size(self, widest: int) -> str:
        """Of the card that it fills, where a wide one has room for `widest` columns."""
        return "full" if len(self.header) > widest else "wide tall" if len(self.rows) > TALL_ROWS else "wide"

    def markdown(self) -> str:
        header, *rows = ([as_markdown(_shown(cell)) for cell in row] for row in (self.header, *self.rows))
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _shown(cell: str | float | None) -> str:
    return cell if isinstance(cell, str) else number(cell)


def heat(text: str, strength: float, hint: str = "") -> Markup:
    """A cell on blue for a strength up to 1, and on orange for one down to −1."""
    colour = "47,111,208" if strength >= 0 else "224,123,26"
    shade = f"background:rgba({colour},{0.62 * math.sqrt(abs(strength)):.2f})"
    return tag("span", text, class_="heat", style=shade, title=hint)


def bar(share: float, colour: str) -> Markup:
    return tag("span", class_="bar", style=f"width:{100 * share:.1f}%;background:{colour}")


def card(title: str, caption: str, body: Markup, size: str = "") -> Markup:
    """`size` is some of "wide", "tall" and "full"."""
    return tag("section", tag("h2", title), tag("p", caption), tag("div", body, class_="body"), class_=size)


def figure(title: str, remark: str, body: Markup) -> Markup:
    """One of the many charts of a card."""
    return tag("figure", tag("figcaption", tag("strong", name(title)), " ", remark), body)


def part_of(shown: int, total: int, things: str) -> str:
    """A sentence for a caption, where something had to be left out."""
    return f" Shown: {shown:,} of {total:,} {things}." if shown < total else ""

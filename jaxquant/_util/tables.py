"""Tables for a terminal and for a notebook.

>>> print(as_text(["path", "flops"], [["head:wte", 12], ["mlp", 3400]]))
path      flops
head:wte  12
mlp       3400
"""

import html
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

# In HTML, a column with longer cells than this may wrap, so that the others stay in view.
_LONGEST_UNWRAPPED = 24
_NUMERIC = re.compile(r"[-+.,?%×/ e0-9]*")


def place(source: str) -> str:
    """Shortens a source location to its file name, line and column: `model.py:12:8`."""
    return os.path.basename(source.partition(" (")[0])


def _cell(value: object) -> str:
    """A cell's text, with control characters escaped, since users' names may hold anything."""
    text = "" if value is None else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(header: Sequence[str], rows: Iterable[Sequence[object]], summary: str = "") -> str:
    """Aligned columns, with a line of `summary` below them."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(header))]
    text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return f"{text}\n{summary}" if summary else text


def _style(column: Sequence[str]) -> str:
    if max(map(len, column), default=0) > _LONGEST_UNWRAPPED:
        layout = "text-align:left;white-space:pre-wrap;overflow-wrap:anywhere;min-width:17ch"
    else:
        numeric = any(column) and all(map(_NUMERIC.fullmatch, column))
        layout = f"text-align:{'right' if numeric else 'left'};white-space:pre"
    return f"{layout};padding:0.3em 0.5em"


def as_html(header: Sequence[str], rows: Iterable[Sequence[object]], summary: str = "") -> str:
    """A table in which every cell is text, with a line of `summary` below it."""
    lines = [[_cell(value) for value in row] for row in rows]
    styles = [_style([line[i] for line in lines]) for i in range(len(header))]

    def tagged(tag: str, line: Sequence[str]) -> str:
        pairs = zip(styles, map(html.escape, line), strict=True)
        cells = (f'<{tag} style="{style}">{text}</{tag}>' for style, text in pairs)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(tagged("td", line) for line in lines)
    # The classes keep a notebook from typesetting what lies between two dollar signs.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><thead>{tagged("th", header)}</thead>'
        f"<tbody>{body}</tbody></table>" + f"<p>{html.escape(summary)}</p>" * bool(summary)
    )


class Table(tuple[T, ...]):
    """A tuple that prints as a table, and as HTML in a notebook. A subclass gives each row."""

    _HEADER: tuple[str, ...]
    _row: Callable[..., Sequence[object]]

    def __getitem__(self, index: Any) -> Any:
        """A slice is a table too, with the same attributes."""
        if not isinstance(index, slice):
            return super().__getitem__(index)
        return type(self)(super().__getitem__(index), **vars(self))

    def _summary(self) -> str:
        return ""

    def __repr__(self) -> str:
        return as_text(self._HEADER, map(self._row, self), self._summary())

    def _repr_html_(self) -> str:
        return as_html(self._HEADER, map(self._row, self), self._summary())

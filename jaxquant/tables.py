"""Tables for a terminal and for a notebook.

>>> print(as_text(["path", "flops"], [["head:wte", 12], ["mlp", 3400]]))
path      flops
head:wte  12
mlp       3400
"""

import html
from collections.abc import Iterable, Sequence
from typing import Any


def _cell(value: Any) -> str:
    """Users' names may hold anything, so what a terminal would obey is spelled out."""
    text = "" if value is None else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_html(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A table in which every cell is text."""

    def line(tag: str, row: Sequence[Any]) -> str:
        cells = (f'<{tag} style="text-align:left">{html.escape(_cell(x))}</{tag}>' for x in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"

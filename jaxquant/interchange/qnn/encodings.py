"""The quantization parameters of a QNN or AIMET file, as `qnn.read` returns them."""

import dataclasses
import difflib
from collections.abc import Iterator, Mapping

import numpy as np

from jaxquant._util import tables
from jaxquant.formats import Format
from jaxquant.interchange.qnn.params import QuantizeParams

_HEADER = ("tensor", "role", "encoding", "codes", "axis", "block", "scales", "scale", "offset")


def span(values: np.ndarray | tuple[()]) -> str:
    """One value, or the least and the largest of several."""
    if np.size(values) == 0:
        return ""
    ends = (np.min(values).item(), np.max(values).item())
    return " to ".join(dict.fromkeys(f"{x:.6g}" if isinstance(x, float) else str(x) for x in ends))


def _row(p: QuantizeParams) -> list[object]:
    codes = str(Format(p.element, None)).replace(":unscaled", "")
    if p.encoding is None:
        return ["(float)", codes, *[""] * 5]
    block = p.block_size
    sizes = "x".join(str(n or "all") for n in block) if isinstance(block, tuple) else block
    axis = "?" if p.axis is None and p.scales.size > 1 and not isinstance(block, tuple) else p.axis
    return [p.encoding.name, codes, axis, sizes, p.scales.size, span(p.scales), span(p.offsets)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Encodings(Mapping[str, QuantizeParams]):
    """The quantized tensors of a file, by name. Prints as a table, and as HTML in a notebook.

    Attributes:
        source: The file's path.
        layout: "encodings", "torch encodings", "bare", "net" or "context binary".
        version: What a file of encodings says that it is.
        roles: "activation" or "parameter", for the tensors of which the file says so.
        unquantized: The names of tensors that the file lists with no quantization.
    """

    _params: Mapping[str, QuantizeParams]
    source: str
    layout: str
    version: str | None
    roles: Mapping[str, str]
    unquantized: tuple[str, ...]

    def __getitem__(self, name: str) -> QuantizeParams:
        if name not in self._params:
            raise _Missing(self, name)
        return self._params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def _rows(self) -> list[list[object]]:
        rows = [[name, self.roles.get(name), *_row(p)] for name, p in self.items()]
        return rows + [[name, "", "(none)", *[""] * 6] for name in self.unquantized]

    def _summary(self) -> str:
        kind = f"{self.layout} {self.version!r}" if self.version else self.layout
        total = len(self) + len(self.unquantized)
        return f"{len(self)} of {total} tensors have an encoding ({kind})"

    def __repr__(self) -> str:
        return tables.as_text(_HEADER, self._rows(), self._summary())

    def _repr_html_(self) -> str:
        return tables.as_html(_HEADER, self._rows(), self._summary())


class _Missing(KeyError):
    """Looks for similar names only when shown, since `in` and `get` raise it too."""

    def __init__(self, encodings: Encodings, name: str) -> None:
        super().__init__(name)
        self.encodings = encodings

    def __str__(self) -> str:
        name, encodings = self.args[0], self.encodings
        if name in encodings.unquantized:
            return f"The tensor {name!r} is not quantized in {encodings.source}."
        nearest = difflib.get_close_matches(str(name), encodings, 3)
        return f"{encodings.source} has no tensor {name!r}. The nearest names are {nearest}."

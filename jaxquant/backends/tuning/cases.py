"""The test problems for checking and timing kernels. Those of one *family* share a kernel.

>>> Case("product", (None, Format.parse("int4/128")), np.dtype("float32"), 3, 4096, 4096).family
'int4/128 product with floats, 2 to 16 rows, float32'
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Operand, Target
from jaxquant.backends.traits import traits
from jaxquant.contraction import Contraction
from jaxquant.formats import Format
from jaxquant.multiword import OzakiConfig, Slices
from jaxquant.multiword.config import PAIR_PRECISION
from jaxquant.multiword.counts import automatic

# The classes of row counts: each one's largest count, its name, and the count used to check it.
_CLASSES = (
    (1, "1 row", 1),
    (16, "2 to 16 rows", 13),
    (32, "17 to 32 rows", 27),
    (64, "33 to 64 rows", 50),
)
_MANY = ("many rows", 200)
# The formats of the rows and of the weight, and the number of rows; 0 is as many as columns.
_MAJOR = [
    ("int8", "int8", 0),
    ("fp8", "fp8", 0),
    (None, "int4/128", 1),
    (None, "int4/128", 16),
    ("int8", "int4/128", 1),
    ("int8", "int8", 1),
    (None, "int8", 1),
]
_MINOR = [
    *(("int8", weight, 16) for weight in ("int8", "int4/128")),
    ("int8", "int8", 64),
    ("int8", "int4/128", 32),
    *((None, weight, 1) for weight in ("int4/32", "int4/64", "uint4/128", "nf4", "mxfp4")),
    ("int8", "int4/128", 0),
    ("int8", "int4/32", 1),
    (None, "int4/128", 32),
    (None, "int8", 16),
    ("fp8", "fp8", 1),
    *((f, f, 0) for f in ("int8/128", "fp8/128", "uint8", "mxfp8", "mxfp4", "nvfp4")),
]


@dataclasses.dataclass(frozen=True)
class Case:
    """A test problem: `m` rows by `n` rows of `k` terms.

    Attributes:
        job: "product", "quantizer" (of the lhs), "ozaki1" or "ozaki2".
        formats: Of the lhs and the rhs.
        prepared: Whether a product's rhs comes rounded, and not as floats of shape (k, n).
    """

    job: str
    formats: tuple[Format | None, Format | None]
    dtype: np.dtype
    m: Any
    n: Any
    k: Any
    prepared: bool = True

    @classmethod
    def product(cls, c: Contraction, lhs: Operand, rhs: Operand) -> "Case":
        """The case for a product. It ignores what is prepared, so preparing changes no choice."""
        m, n = (c.matrix_shape(side)[1] for side in (0, 1))
        if rhs.format is None or (lhs.format and c.is_concrete and n < m and n <= _CLASSES[-1][0]):
            lhs, rhs, m, n = rhs, lhs, n, m
        return cls("product", (lhs.format, rhs.format), c.dtype, m, n, c.k)

    @classmethod
    def quantizer(cls, c: Contraction, side: int, x: Any) -> "Case":
        return cls("quantizer", (x.format, None), x.values.dtype, c.matrix_shape(side)[1], 1, c.k)

    @classmethod
    def ozaki(cls, c: Contraction, config: OzakiConfig) -> "Case":
        job = "ozaki1" if isinstance(config.code, Slices) else "ozaki2"
        m, n = sorted(c.matrix_shape(side)[1] for side in (0, 1)) if c.is_concrete else (c.k, c.k)
        return cls(job, (None, None), np.dtype("float64" if config.wide else "float32"), m, n, c.k)

    @property
    def _rows(self) -> tuple[str, int]:
        few = (rows[1:] for rows in _CLASSES if isinstance(self.m, int) and self.m <= rows[0])
        return next(few, _MANY)

    @property
    def family(self) -> str:
        if self is SAMPLE:
            return "all products"
        rows, weight = self.formats
        what = f"{weight or rows} {self.job}" if rows or weight else self.job
        what += f" with {rows or 'floats'}" if weight and rows != weight else ""
        return f"{what}, {self._rows[0]}, {self.dtype}"

    @property
    def size(self) -> int:
        """The entries of the larger operand, or 0 if that is symbolic."""
        sizes = self.m * self.k, self.n * self.k
        return max(sizes) if all(isinstance(size, int) for size in sizes) else 0

    @property
    def contraction(self) -> Contraction:
        shape, axis = ((self.n, self.k), 1) if self.prepared else ((self.k, self.n), 0)
        dims = (((1,), (axis,)), ((), ()))
        return Contraction((self.m, self.k), shape, dims, self.dtype, self.dtype)

    def config(self, target: Target) -> OzakiConfig:
        """The configuration of guarded Ozaki emulation for this case."""
        paired, bits = traits(target.platform).pairs_float64, jnp.finfo(self.dtype).nmant + 1
        bits = min(bits, PAIR_PRECISION) if paired else bits
        code = automatic(self.job == "ozaki2", bits, self.k)
        return OzakiConfig(code, self.k, bits, paired and self.job == "ozaki1", paired, bits > 24)

    def ragged(self) -> "Case":
        """A slightly smaller case, with a partial last tile of rows and of columns."""
        m = self.m - 8 * (self._rows == _MANY)
        return dataclasses.replace(self, m=m, n=max(self.n - 24, 1))

    def large(self, target: Target) -> "Case":
        """A case of this family that keeps a device busy, and fits in memory beside a model."""
        side = usual_size(target) // (4 if self.job.startswith("ozaki") else 2)
        m = side if self._rows == _MANY else self._rows[1]
        n = side * 7 // 2 if self.job == "product" and m < side else side
        return dataclasses.replace(self, m=m, n=n, k=side, prepared=True)

    def small(self, target: Target) -> list["Case"]:
        """Quick cases of the same family, which leave the last tiles ragged."""
        case = dataclasses.replace(self, m=self._rows[1], n=328, k=1280, prepared=False)
        whole = any(format and format.superblocks for format in self.formats)
        ragged = dataclasses.replace(case, k=768 if whole else 600, prepared=True)
        cases = [ragged, case] if self.job == "product" else [ragged]
        tiled = self.job.startswith("ozaki") or all(self.formats)
        if self._rows == _MANY and tiled and target.platform == "cuda":
            # Only with more tiles than blocks does each take several, in its usual schedules.
            cases += [dataclasses.replace(ragged, m=1160, n=3976, k=k) for k in (768, 4352)]
        return cases


SAMPLE = Case("product", (Format.parse("int8"),) * 2, np.dtype("float32"), 3, 70, 200)


def usual_size(target: Target) -> int:
    """The side of matrices that keep a device busy, and take seconds at most."""
    return 2048 if target.platform == "cpu" else 8192


def catalogue(size: int, target: Target) -> Iterator[tuple[Case, bool]]:
    """Yields the cases to time at about this size, by importance, and whether each is major."""
    device, single = traits(target.platform), np.dtype("float32")
    usual = single if target.platform == "cpu" else np.dtype(jnp.bfloat16)

    def product(rows: str | None, weight: str, m: int, dtype: np.dtype = usual) -> Case:
        formats = Format.parse(rows) if rows else None, Format.parse(weight)
        return Case("product", formats, dtype, m or size, size * 7 // 2 if m else size, size)

    def ozaki(job: str, dtype: str) -> Case:
        return Case(job, (None, None), np.dtype(dtype), size, size, size)

    jobs = ["ozaki1"] if device.pairs_float64 else ["ozaki2", "ozaki1"]
    emulated = [ozaki(job, dtype) for job in jobs for dtype in ("float64", "float32")]
    yield from ((case, True) for case in (*(product(*row) for row in _MAJOR), *emulated[:2]))
    # Only a float32 result shows how many bits a sum of fp8 products keeps.
    wide = [product(f, f, 0, single) for f in ("fp8", "int8") if usual != single]
    formats = [(Format.parse(name), None) for name in ("int8", "fp8")]
    quantizers = [Case("quantizer", pair, usual, size, 1, size) for pair in formats]
    rest = *wide, *(product(*row) for row in _MINOR), *quantizers, *emulated[2:]
    yield from ((case, False) for case in rest)

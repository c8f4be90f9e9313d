"""The `Backend` protocol: the operands that a backend is given, and the kernels it returns.

A backend is asked with shapes, dtypes, formats and the target, never with values. It answers with
a kernel, which is then traced inside a lowering rule, or with its reason for declining. No
operand or result is empty.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Grid
from jaxquant.multiword import OzakiConfig
from jaxquant.strided import Strided

_STATIC = {"static": True}
# As a kernel's `slower`, this is one that the listing does not trouble to repeat.
TOO_SMALL = "it would save microseconds, which do not repay compiling it"


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is being lowered for.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu".
        device_kind: As `jax.Device.device_kind`, or "" where it cannot be known.
        partitioned: Whether the compiler may split arrays over devices. If so, avoid merging,
            slicing or looping over axes, any of which may be sharded.
        portable: Whether the program may run in another process or on another platform, as one
            made by `jax.export` may.
        indivisible: Whether it is partitioned in a way that `sharded` cannot follow.
    """

    platform: str
    device_kind: str = ""
    partitioned: bool = False
    portable: bool = False
    indivisible: bool = False

    @property
    def one_cpu(self) -> bool:
        """Whether this is a CPU that holds every array whole."""
        return self.platform == "cpu" and not self.partitioned


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A quantized matrix of shape (batch, rows, K).

    Attributes:
        codes: As `QArray.codes` if `packed`, and else one code to an entry.
        params: One entry for each block, or sizes of 1 that broadcast.
        source: If it is a part of a larger array, where. Reading it there saves a copy.
        columns: If `codes` were transposed from (batch, K, rows), those, packed along the rows.
    """

    format: Format = dataclasses.field(metadata=_STATIC)
    codes: jax.Array
    params: Grid
    packed: bool = dataclasses.field(metadata=_STATIC)
    source: "Stacked | Lines | None" = None
    columns: jax.Array | None = None


class Stacked(NamedTuple):
    """Entry `index[b]` of `whole`, for each `b` of the batch. Indices are int32."""

    whole: Quantized
    index: jax.Array  # type: ignore[assignment]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Lines:
    """Where packed codes lie in a cache: line `i` of entry `b` is number `first[b] + i * step`.

    The last axis of `codes` runs along a line: a row of the matrix, or one of its `columns` if it
    has those. In such a column, a code that is not finite counts as zero where it meets a zero.
    `skip` gives, for each entry, the bytes of a line that come before its own.
    """

    codes: jax.Array
    first: jax.Array
    step: int = dataclasses.field(metadata=_STATIC)
    skip: Any = 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Floats:
    """An operand in its own axes, which the backend rounds, so that it may do so as it multiplies.

    Attributes:
        format: What to round it to, as `codec.fit_and_encode` does. None leaves it as it is.
        given: Static parameters, for the operand seen as (batch, rows, K).
        source: If `values` are copies, such as a convolution's windows, where their entries lie.
    """

    format: Format | None = dataclasses.field(metadata=_STATIC)
    values: jax.Array
    given: Grid = dataclasses.field(default_factory=Grid)
    source: Strided | None = None


Operand = Quantized | Floats
# Where an operand's entries lie within a larger array.
Source = Stacked | Lines | Strided


class Job(NamedTuple):
    """A product and its operands."""

    c: Contraction
    lhs: Operand
    rhs: Operand


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A backend's implementation of one job. `run` takes the operands that it was asked about.

    `note` is for the listing. `slower` says why "auto" should prefer a later backend, if it should.
    `finds_nans` is a side whose rows give NaN if they hold one, even under static scales.
    `run_all` takes several `Job`s of this backend that share a float input, and rounds it once.
    """

    run: Callable[..., Any]
    note: str | None = None
    slower: str | None = None
    finds_nans: int | None = None
    run_all: Callable[[Sequence[Job]], list[jax.Array]] | None = None


@dataclasses.dataclass(frozen=True)
class Declined:
    """Why a backend cannot do a job."""

    reason: str


class Backend(Protocol):
    """A family of kernels. To be used, it is listed in `select.BACKENDS`.

    Kernels are traced with 64-bit types enabled, so they must name every dtype. They are never
    differentiated or batched.
    """

    @property
    def name(self) -> str:
        """What the listing calls it. "cpu", "gpu" and "tpu" are asked only on such a device."""

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel | Declined:
        """`run(x)` rounds one side of `c`, and returns it as `Quantized`."""

    def matmul(
        self, c: Contraction, lhs: Operand, rhs: Operand, target: Target
    ) -> Kernel | Declined:
        """`run(lhs, rhs)` returns the product, of shape `c.out_shape` and type `c.dtype`.

        Whether a side comes as `Floats`, or as the `Quantized` that rounding them gives, must
        change no bit of it.
        """

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> Any:
        """A `common.ozaki.Passes` for an emulated product, or `Declined`."""


@runtime_checkable
class Tunable(Protocol):
    """A backend whose kernels can be cut up in several ways, between which `tune` chooses."""

    def tilings(self, rows: int) -> list[tuple[int, ...]]:
        """The tile sizes worth trying for a product with this many rows."""

    def tiled(self, tiles: tuple[int, ...]) -> Backend:
        """The same backend, with these tile sizes in place of its default."""

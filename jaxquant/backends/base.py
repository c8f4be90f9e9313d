"""What a scheme hands to a backend, and what a backend answers.

A backend is asked with shapes, dtypes, formats and the target, never with values. It answers with
a kernel, which is then traced inside a lowering rule, or with its reason for declining. No
operand or result is empty.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxquant.formats import Format, Grid

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix of shape (batch, rows, K) that is rounded already.

    Attributes:
        codes: As `QArray.codes` if `packed`, and else one code to an entry.
        params: One entry for each block, or sizes of 1 that broadcast.
    """

    format: Format = dataclasses.field(metadata=_STATIC)
    codes: jax.Array
    params: Grid
    packed: bool = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Floats:
    """An operand in its own axes, which the backend rounds, so that it may do so as it multiplies.

    Attributes:
        format: What to round it to, as `codec.fit_and_encode` does. None leaves it as it is.
        given: Static parameters, for the operand seen as (batch, rows, K).
    """

    format: Format | None = dataclasses.field(metadata=_STATIC)
    values: jax.Array
    given: Grid = dataclasses.field(default_factory=Grid)


Operand = Quantized | Floats


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A backend's way to do one job.

    Attributes:
        run: Takes the operands that the backend was asked about.
        note: What the listing should say of it, such as that it multiplies in float32.
        slower: Why "auto" should prefer a later backend, if it should.
    """

    run: Callable[..., Any]
    note: str | None = None
    slower: str | None = None


@dataclasses.dataclass(frozen=True)
class Declined:
    """Why a backend cannot do a job."""

    reason: str

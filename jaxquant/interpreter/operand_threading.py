"""Passes access paths as operands into a body that may not close over their tracers."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxquant.interpreter.handlers import Loop
from jaxquant.tracking.access import Access
from jaxquant.tracking.leaves import split

Unpack = Callable[[Sequence[Any]], tuple[list[Access | None], tuple[Loop, ...]]]


def pack(
    accesses: Sequence[Access | None], loops: tuple[Loop, ...] = ()
) -> tuple[list[Any], Unpack]:
    """The extra operands, through which no derivative passes, and the function that unpacks them.

    That function holds no tracer, so a rule may keep it. An index that was a loop's counter is so
    again, by identity, once unpacked.
    """
    arrays, skeleton = split((list(accesses), loops))
    distinct = {id(x): x for x in arrays}
    places = {key: place for place, key in enumerate(distinct)}
    slots = [places[id(x)] for x in arrays]
    extras = [lax.stop_gradient(x) for x in distinct.values()]
    return extras, lambda operands: skeleton.fill([operands[slot] for slot in slots])

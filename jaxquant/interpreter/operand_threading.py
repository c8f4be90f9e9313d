"""Passes access paths as operands into a body that may not close over their tracers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxquant.interpreter.handlers import Loop
from jaxquant.tracking.access import Access
from jaxquant.tracking.leaves import Skeleton, split


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """Access paths and loops without their arrays. It holds no tracer, so a rule may keep it.

    `slots` gives each array's place among the operands. An index that was a loop's counter is so
    again, by identity, once unpacked.
    """

    skeleton: Skeleton
    slots: list[int]

    def unpack(self, arrays: Sequence[Any]) -> tuple[list[Access | None], tuple[Loop, ...]]:
        return self.skeleton.fill([arrays[slot] for slot in self.slots])


def pack(
    accesses: Sequence[Access | None], loops: tuple[Loop, ...] = ()
) -> tuple[list[Any], Packed]:
    """The extra operands, through which no derivative passes, and how to unpack them."""
    arrays, skeleton = split((list(accesses), loops))
    distinct = {id(x): x for x in arrays}
    slots = {key: slot for slot, key in enumerate(distinct)}
    packed = Packed(skeleton, [slots[id(x)] for x in arrays])
    return [lax.stop_gradient(x) for x in distinct.values()], packed

"""The arguments of the interpreter's rules for calls and loops (see `control` and `custom`).

A `Visit` is one equation with its operands. A `Cursor` is the interpreter's state at that equation.
"""

import abc
import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from jax import lax

from jaxquant.interpreter.handlers import Handler, Loop, Watcher
from jaxquant.interpreter.origins import Origin, Origins
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.tracking.access import Access, Value
from jaxquant.tracking.leaves import split


@dataclasses.dataclass(frozen=True, eq=False)
class Cursor(abc.ABC):
    """The handler, caches, and the scopes and loops around an equation, as in `SiteInfo`.

    `state` has the positions of the `QArray` leaves that are written to. `seen` counts the sites
    of each path, to number them. `bodies` caches rewritten calls by fingerprint.
    """

    handler: Handler
    origins: Origins
    watcher: Watcher | None = None
    state: frozenset[int] = frozenset()
    seen: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    relevant: dict[Any, bool] = dataclasses.field(default_factory=dict)
    expansions: dict[Equation, Program | None] = dataclasses.field(default_factory=dict)
    bodies: dict[Any, Any] = dataclasses.field(default_factory=dict)
    scopes: tuple[str, ...] = ()
    loops: tuple[Loop, ...] = ()
    repeats: int = 1
    in_custom_rule: bool = False
    manual: bool = False

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @abc.abstractmethod
    def run(self, program: Program, args: list[Value], origins: Sequence[Origin]) -> list[Value]:
        """Evaluates a program inside this cursor's scopes and loops."""


class Visit(NamedTuple):
    """An equation that the walk has reached, with its operands and their origins."""

    walker: Cursor
    eqn: Equation
    operands: list[Value]
    origins: list[Origin]

    def bind(self, args: Sequence[Any], **changes: Any) -> list[Value]:
        """Applies the equation's primitive to these arrays, with some parameters changed."""
        return list(map(Value, compat.bind(self.eqn, args, **changes)))


Unpack = Callable[[Sequence[Any]], tuple[list[Access | None], tuple[Loop, ...]]]


def pack(
    accesses: Sequence[Access | None], loops: tuple[Loop, ...] = ()
) -> tuple[list[Any], Unpack]:
    """Passes access paths as operands into a body that may not close over their tracers.

    Returns the extra operands, through which no derivative passes, and the function that unpacks
    them. That function holds no tracer, so a rule may keep it. An index that was the same object
    as a loop's counter still is after unpacking.
    """
    arrays, skeleton = split((list(accesses), loops))
    distinct = {id(x): x for x in arrays}
    places = {key: place for place, key in enumerate(distinct)}
    slots = [places[id(x)] for x in arrays]
    extras = [lax.stop_gradient(x) for x in distinct.values()]
    return extras, lambda operands: skeleton.fill([operands[slot] for slot in slots])

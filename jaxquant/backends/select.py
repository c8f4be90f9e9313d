"""The backends in order of preference, and the choice between them.

>>> choices()[:3]
('auto', 'xla', 'pallas')
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant.backends.base import Backend, Declined, Floats, Operand, Quantized, Target
from jaxquant.backends.devices import FAMILIES
from jaxquant.backends.pallas import Hopper, Tpu
from jaxquant.backends.xla import Xla
from jaxquant.backends.xla.ozaki import Passes
from jaxquant.contraction import Contraction
from jaxquant.multiword import Recipe

# The first that accepts a job gets it. The last accepts everything.
BACKENDS: tuple[Any, ...] = (
    Hopper(),
    Tpu(),
    Xla(),
)

_PALLAS = {"gpu": Hopper, "tpu": Tpu}


def choices() -> tuple[str, ...]:
    """What `Plan.backend` may be."""
    named = (backend.name for backend in BACKENDS[:-1] if backend.name not in _PALLAS)
    return "auto", "xla", "pallas", *(f"interpret:{name}" for name in _PALLAS), *named


def candidates(choice: str, target: Target) -> list[Backend]:
    """The backends that a choice tries before XLA, in order."""
    if choice not in choices():
        raise ValueError(f"There is no backend {choice!r}. Choose one of {choices()}.")
    family = FAMILIES.get(target.platform, "")
    if choice == "auto":
        others = set(FAMILIES.values()) - {family}
        return [backend for backend in BACKENDS[:-1] if backend.name not in others]
    if choice == "pallas" or choice.startswith("interpret:"):
        simulated = choice.partition(":")[2]
        pallas: Any = _PALLAS.get(simulated or family, Hopper)
        return [pallas(insist=True, interpret=bool(simulated))]
    return [backend for backend in BACKENDS[:-1] if backend.name == choice]


class Selector:
    """What a scheme is handed for one contraction: it gives each job to the first that accepts.

    Args:
        choice: One of `choices()`. "auto" tries all backends, and passes over a kernel that says
            it is slower. The others try one backend, whatever its speed, and then XLA.
        target: What the program is being lowered for.

    Attributes:
        name: The backend that multiplied.
        note: What its kernel said of itself.
        passed_over: Why each backend before it did not multiply, by name.
    """

    def __init__(self, choice: str, target: Target) -> None:
        self.choice, self.target = choice, target
        self._backends = [*candidates(choice, target), BACKENDS[-1]]
        self.name, self.note = "xla", None
        self.passed_over: dict[str, str] = {}

    @property
    def reason(self) -> str:
        """Why no other backend than XLA multiplied."""
        return "; ".join(self.passed_over.values())

    @property
    def remarks(self) -> list[str]:
        """What the listing says of the choice."""
        reasons = (f"no {name} kernel: {why}" for name, why in self.passed_over.items())
        return [*filter(None, [self.note]), *reasons]

    def quantize(self, c: Contraction, side: int, x: Floats) -> Quantized:
        """Rounds one side of `c`."""
        _, kernel, _ = self._first(lambda backend: backend.quantizer(c, side, x, self.target))
        return kernel.run(x)

    def draw(self, c: Contraction, side: int, x: Floats, key: jax.Array) -> Quantized:
        """Rounds one side stochastically, which is always left to XLA."""
        return Xla().draw(c, side, x, key, self.target)

    def matmul(self, c: Contraction, lhs: Operand, rhs: Operand) -> jax.Array:
        """The product, of shape `c.out_shape` and type `c.dtype`."""
        return self._choose(lambda backend: backend.matmul(c, lhs, rhs, self.target)).run(lhs, rhs)

    def ozaki(self, c: Contraction, recipe: Recipe) -> Passes:
        """The passes of an emulated product."""
        return self._choose(lambda backend: backend.ozaki(c, recipe, self.target))

    def _choose(self, ask: Callable[[Backend], Any]) -> Any:
        self.name, answer, self.passed_over = self._first(ask)
        self.note = answer.note
        return answer

    def _first(self, ask: Callable[[Backend], Any]) -> tuple[str, Any, dict[str, str]]:
        reasons = {}
        for backend in self._backends:
            answer = ask(backend)
            if isinstance(answer, Declined):
                reasons[backend.name] = answer.reason
            elif answer.slower and self.choice == "auto":
                reasons[backend.name] = answer.slower
            else:
                return backend.name, answer, reasons
        raise AssertionError(f"The last backend must accept everything: {reasons}.")

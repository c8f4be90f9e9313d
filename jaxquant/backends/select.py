"""The backends in order of preference, and the choice between them.

>>> choices()[:3]
('auto', 'xla', 'pallas')
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant.backends.base import (
    TOO_SMALL,
    Backend,
    Declined,
    Floats,
    Job,
    Kernel,
    Operand,
    Quantized,
    Target,
)
from jaxquant.backends.common.attention import Attends, Attention
from jaxquant.backends.common.operands import Side
from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.cpu import Cpu
from jaxquant.backends.devices import FAMILIES
from jaxquant.backends.pallas import Gpu, Tpu
from jaxquant.backends.tuning import trust
from jaxquant.backends.tuning.cases import SAMPLE, Case
from jaxquant.backends.xla import Xla, XlaProducts
from jaxquant.contraction import Contraction
from jaxquant.multiword import OzakiConfig

# The first that accepts a job gets it. The last accepts everything.
BACKENDS: tuple[Backend, ...] = (Cpu(), Gpu(), Tpu(), Xla())

SIMULATED = {"gpu": Gpu, "tpu": Tpu}
# Tuned tiles serve matrices down to this many times smaller than those timed. A CPU's kernels are
# presumed to win, so there a timing counts only so far, and only if it shows a clear loss.
_REACH, _CLEARLY_SLOWER = 16, 0.95


def choices() -> tuple[str, ...]:
    """What `Plan.backend` may be."""
    named = (backend.name for backend in BACKENDS[:-1] if backend.name not in SIMULATED)
    return "auto", "xla", "pallas", *(f"interpret:{name}" for name in SIMULATED), *named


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
        pallas: Any = SIMULATED.get(simulated or family, Gpu)
        return [pallas(insist=True, interpret=bool(simulated))]
    return [backend for backend in BACKENDS[:-1] if backend.name == choice]


class Selector:
    """Gives each job of one contraction to the first backend that accepts it.

    The `choice` "auto" tries all backends, and passes over a kernel that is slower or fails its
    check. Any other of `choices()` tries one backend as it is, and then XLA. Afterwards `name`,
    `note` and `finds_nans` describe the kernel that multiplied, and `passed_over` has each earlier
    backend's reason.
    """

    def __init__(self, choice: str, target: Target) -> None:
        self.choice, self.target = choice, target
        self._backends = [*candidates(choice, target), BACKENDS[-1]]
        self.name, self.note = "xla", None
        self.finds_nans: int | None = None
        self.passed_over: dict[str, str] = {}

    @property
    def reason(self) -> str:
        """Why no other backend than XLA multiplied."""
        return "; ".join(self.passed_over.values())

    @property
    def remarks(self) -> list[str]:
        """What the listing says of the choice."""
        told = ((name, why) for name, why in self.passed_over.items() if why != TOO_SMALL)
        reasons = (f"no {name} kernel: {why}" for name, why in told)
        return [*filter(None, [self.note]), *reasons]

    def quantize(self, c: Contraction, side: int, x: Floats) -> Quantized:
        """Rounds one side of `c`."""
        # The listing names the backend that multiplies, so this asks a copy.
        case, own = Case.quantizer(c, side, x), copy.copy(self)
        return own._choose(case, lambda each: each.quantizer(c, side, x, self.target)).run(x)

    def draw(self, c: Contraction, side: int, x: Floats, key: jax.Array) -> Quantized:
        """Rounds one side stochastically, which is always left to XLA."""
        return Side(c, side, x, XlaProducts(self.target)).drawn(key)

    def matmul(self, c: Contraction, lhs: Operand, rhs: Operand) -> jax.Array:
        """The product, of shape `c.out_shape` and type `c.dtype`."""
        kernel = self._product(c, lhs, rhs)
        self.finds_nans = kernel.finds_nans
        return kernel.run(lhs, rhs)

    def matmuls(self, jobs: Sequence[Job]) -> list[jax.Array] | None:
        """Products that share a float input, if a backend runs them together."""
        runs = [self._product(*job).run_all for job in jobs]
        return runs[0](jobs) if runs[0] and all(runs) else None

    def _product(self, c: Contraction, lhs: Operand, rhs: Operand) -> Kernel:
        def ask(backend: Backend) -> Any:
            if lhs.format or rhs.format or backend is self._backends[-1]:
                return backend.matmul(c, lhs, rhs, self.target)
            return Declined("both operands are floats, as values with offsets are decoded")

        return self._choose(Case.product(c, lhs, rhs), ask)

    def ozaki(self, c: Contraction, config: OzakiConfig) -> Passes:
        """The passes of an emulated product."""
        case = Case.ozaki(c, config)
        return self._choose(case, lambda backend: backend.ozaki(c, config, self.target))

    @property
    def attends(self) -> bool:
        """Whether any of its backends has a kernel for all of attention."""
        return any(isinstance(backend, Attends) for backend in self._backends)

    def attention(self, job: Attention) -> Kernel | Declined:
        """The kernel for all of attention. It is trusted wherever its backend's products are."""
        answer: Kernel | Declined = Declined("no backend of this device takes it whole")
        for backend in self._backends:
            if isinstance(backend, Attends) and isinstance(answer, Declined):
                self.name, answer = backend.name, backend.attention(job, self.target)
                if self.choice == "auto" and isinstance(answer, Kernel):
                    fault = answer.slower or trust.record_for(backend, SAMPLE, self.target).fault
                    answer = Declined(fault) if fault else answer
        return answer

    def _choose(self, case: Case, ask: Callable[[Backend], Any]) -> Any:
        self.passed_over = {}
        for backend in self._backends:
            answer, last = ask(backend), backend is self._backends[-1]
            if self.choice == "auto" and not (last or isinstance(answer, Declined)):
                answer = self._vetted(backend, case, ask, answer)
            if not isinstance(answer, Declined):
                break
            self.passed_over[backend.name] = answer.reason
        self.name, self.note = backend.name, answer.note
        return answer

    def _vetted(self, backend: Any, case: Case, ask: Callable[[Backend], Any], answer: Any) -> Any:
        """Declines a kernel that failed its check, or was timed as slower than XLA."""
        if answer.slower:
            return Declined(answer.slower)
        record = trust.record_for(backend, case, self.target)
        if record.fault:
            return Declined(f"it has not passed its check: {record.fault}")
        near = 0 < record.size <= _REACH * case.size
        needed = _CLEARLY_SLOWER * near if self.target.platform in trust.SAMPLED else 1
        if record.size and record.speedup < needed:
            return Declined(f"it was timed at {record.speedup:.2f} of XLA's speed")
        return ask(backend.tiled(record.tiles)) if near and record.tiles else answer

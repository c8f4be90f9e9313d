"""Writes attention's steps as passes over one row of scores, and finds the keys that are masked.

Each reduction is a pass along the row, and a last pass leaves the weights where the scores were.

The *logits* are what the softmax is given. A key is *masked* for a row if its logit can be shown to
be below `FAINT` without its score. Such keys are left out, and the row then checks that they would
have changed no sum and had weights of exactly 0. If not, as in a row that is wholly masked or NaN,
the caller computes it again with every key. So leaving keys out changes no bit.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxquant.backends.common.attention import REDUCTIONS, RowStep
from jaxquant.backends.cpu.floats import BF16, F16, MAGIC, convert
from jaxquant.backends.cpu.ir import BOOL, F32, I32, I64, U8, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.tracing import ELEMENTWISE
from jaxquant.backends.cpu.vectors import across
from jaxquant.backends.cpu.views import ViewKind, place

# Above the -10,000 with which BERT masks, and far below any logit that matters.
FAINT = -5000.0
# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LN2 = 0.693359375, math.log(2) - 0.693359375
# Taylor's series. The first term that is left out is under 2**-27 of the sum where each is used.
_EXP = [1 / math.factorial(n) for n in range(8)]
_ARTANH = [1 / n for n in range(1, 11, 2)]
_TANH = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075]


def _polynomial(x: IrValue, coefficients: list[float]) -> IrValue:
    top = x.f.constant(coefficients[-1], F32)
    return functools.reduce(lambda total, c: x.fma(total, c), coefficients[-2::-1], top)


def _exp(x: IrValue) -> IrValue:
    """`2**n · exp(r)`, with `|r| <= log(2) / 2`. Subnormal results are 0, as XLA's are."""
    shifted = x.fma(1 / math.log(2), MAGIC)
    n = shifted - MAGIC
    series = _polynomial(n.fma(-_LN2[1], n.fma(-_LN2[0], x)), _EXP)
    result = (series.view(I32) + (shifted.view(I32) << 23)).view(F32)
    result = (x <= 88.72283).where(result, np.inf)
    return (x >= -87.33).where(result, (x < 0).where(x.f.constant(0, F32), x))


def _log(x: IrValue) -> IrValue:
    """`n · log(2) + 2 · artanh((m - 1) / (m + 1))`, with `m` within a factor of √2 of 1."""
    n = (x.view(I32) - int(np.float32(0.5**0.5).view(I32))) >> 23
    m = (x.view(I32) - (n << 23)).view(F32)
    s = (m - 1) / (m + 1)
    result = n.cast(F32).fma(math.log(2), 2 * s * _polynomial(s * s, _ARTANH))
    special = x.equals(0).where(x.f.constant(-np.inf, F32), x.apply("sqrt"))
    return ((x > 0) & (x < np.inf)).where(result, special)


def _tanh(x: IrValue) -> IrValue:
    size = x.apply("fabs")
    large = 1 - x.f.constant(2, F32) / (_exp(size * 2) + 1)
    return (size < 0.4).where(x * _polynomial(x * x, _TANH), large.apply("copysign", x))


_RULES: dict[str, Callable[..., IrValue]] = ELEMENTWISE | {
    "exp": _exp,
    "exp2": lambda x: _exp(x * math.log(2)),
    "log": _log,
    "tanh": _tanh,
    "logistic": lambda x: x.f.constant(1, F32) / (_exp(0 - x) + 1),
    "convert_element_type": lambda x: x,
}
# The operations that are non-decreasing in every operand.
_RISING = {"add", "max", "min", "clamp", "convert_element_type", "exp", "exp2", "tanh", "logistic"}


def _typed(x: IrValue, dtype: np.dtype) -> IrValue:
    """Converts to `dtype`, except that 16-bit floats are rounded and then held as float32."""
    return convert(convert(x, dtype), F32) if dtype in (BF16, F16) else convert(x, dtype)


class Softmax(NamedTuple):
    """`Attention`'s `steps` and `results`, and each input's view and whether keys have stride 1."""

    steps: tuple[RowStep, ...]
    results: tuple[int, ...]
    inputs: tuple[tuple[ViewKind, bool], ...]

    @property
    def logits(self) -> int | None:
        """The step that gives the logits: the operand of the first maximum, or else exponential."""
        found = (s for op in ("reduce_max", "exp", "exp2") for s in self.steps if s.op == op)
        return next((step.operands[0] for step in found if step.scored), None)


class _Row:
    """Emits the steps of one row of scores. `known` keeps those with one value for all keys."""

    def __init__(self, f: Function, softmax: Softmax, row: IrValue) -> None:
        self.f, self.softmax, self.steps = f, softmax, softmax.steps
        self.known: dict[int, IrValue] = {}
        self.sources = [
            start_of(f, f"input{i}.", kind) + place(f, f"input{i}.batch", kind.counts[0], row)
            for i, (kind, _) in enumerate(softmax.inputs)
        ]
        self.settle()

    def settle(self) -> None:
        """Writes every step that is the same for all keys, and whose operands are known by now."""
        for i, step in enumerate(self.steps):
            if not step.keyed and i not in self.known and set(step.operands) <= self.known.keys():
                self.value(i, None, self.known)

    def value(self, i: int, key: IrValue | None, known: dict[int, IrValue]) -> IrValue:
        """Emits step `i` for a vector of keys from `key` on, and caches it in `known`."""
        if i not in known:
            step = self.steps[i]
            if step.op == "constant":
                held = F32 if step.dtype in (BF16, F16) else step.dtype
                result = self.f.constant(step.value, held)
            elif step.op == "input":
                result = self._input(step, key)
            else:
                result = _RULES[step.op](*(self.value(x, key, known) for x in step.operands))
            known[i] = _typed(result, step.dtype)
        return known[i]

    def _input(self, step: RowStep, key: IrValue | None) -> IrValue:
        f, at, (kind, adjacent) = self.f, self.sources[step.value], self.softmax.inputs[step.value]
        dtype = U8 if step.dtype == BOOL else step.dtype
        if key is None or not step.keyed:
            return at.load(dtype)
        if adjacent:
            return (at + key * dtype.itemsize).load_first(f.size("length") - key, dtype, f.lanes)
        gathered = f.local(dtype.itemsize * f.lanes)
        for lane in f.loop(f.lanes):
            own = (key + lane).min(f.size("length") - 1)
            found = at + place(f, f"input{step.value}.row", kind.counts[1], own)
            (gathered + lane * dtype.itemsize).store(found.load(dtype))
        return gathered.load(dtype, f.lanes)

    def bound(self, i: int, given: Mapping[int, IrValue], key: IrValue | None) -> IrValue | None:
        """An upper bound on step `i`, from the bounds `given` for others. NaN or None if unknown.

        Without a `key`, the bound holds for every key.
        """
        step, nan = self.steps[i], self.f.constant(np.nan, F32)
        if i in given or not step.keyed:
            return given[i] if i in given else self.known.get(i)
        if not step.scored:
            return None if key is None else self.value(i, key, dict(self.known))
        moving = [self.steps[x].keyed and self.steps[x].scored for x in step.operands]
        skip = step.op == "select_n" and key is None
        bounds = (self.bound(x, given, key) for x in step.operands[skip:])
        xs = [x for x in bounds if x is not None]
        if step.dtype not in (F32, BF16, F16) or skip + len(xs) < len(step.operands):
            return None
        if skip:
            return xs[0].equals(xs[1]).where(xs[0], nan)
        if step.op in ("mul", "div") and moving in ([True, False], [False, step.op == "mul"]):
            factor = xs[moving[0]]
            rises = factor >= 0 if step.op == "mul" else factor > 0
            return rises.where(_typed(_RULES[step.op](*xs), step.dtype), nan)
        fixed = {"sub": 1, "select_n": 0}.get(step.op)  # The operand that must not be a bound.
        if step.op in _RISING or (fixed is not None and not moving[fixed]):
            return _typed(_RULES[step.op](*xs), step.dtype)
        return None

    def masked(self, key: IrValue, ceiling: IrValue) -> IrValue | None:
        """Whether a vector of keys is masked, given that no score is above `ceiling`."""
        scores = next(i for i, step in enumerate(self.steps) if step.op == "scores")
        logits, given = self.softmax.logits, {scores: _typed(ceiling, self.steps[scores].dtype)}
        if logits is None or (most := self.bound(logits, given, key)) is None:
            return None
        beyond = self.f.first_lanes(self.f.size("length") - key, self.f.lanes) ^ 1
        return ((most < FAINT) | beyond).reduce("and")

    def unharmed(self) -> IrValue | None:
        """Whether keys with logits up to `FAINT` add nothing to the reductions or the weights."""
        result, logits = self.f.constant(1, BOOL), self.softmax.logits
        uses = [(s.operands[0], i) for i, s in enumerate(self.steps) if s.op in REDUCTIONS]
        for term, total in [*uses, (self.softmax.results[0], None)]:
            for logit in (FAINT, -np.inf):  # A rising function that is 0 at both is 0 between them.
                given = {} if logits is None else {logits: self.f.constant(logit, F32)}
                if (most := self.bound(term, given, None)) is None:
                    return None
                is_max = total is not None and self.steps[total].op == "reduce_max"
                result &= most <= self.known[total] if is_max else most.equals(0)  # type: ignore[index]
        return result

    def passes(self, scores: Pointer, low: IrValue, high: IrValue) -> None:
        """Turns the scores from `low` to `high` into weights. Lanes past the last key get 0."""
        f, steps = self.f, self.steps
        done = {i for i, step in enumerate(steps) if step.op == "scores"}
        stored = dict.fromkeys(done, scores)
        varying = {i for i, step in enumerate(steps) if step.keyed and step.scored}
        places = [scores, *(f.buffer("spare") + n * f.size("stride") for n in range(len(varying)))]

        def along(term: int, pending: set[int], fill: float) -> Iterator[tuple[IrValue, IrValue]]:
            """One pass. It stores what the `pending` steps will need, in place of what it read."""
            for key in f.loop(high, f.lanes, low):
                known = {i: (at + 4 * key).load(F32, f.lanes) for i, at in stored.items()}
                known = self.known | known
                x = self.value(term, key, known)
                done.update(i for i in varying & known.keys() if known[i].dtype == F32)
                kept = sorted(_frontier(steps, pending, done))
                stored.clear()
                stored.update(zip(kept, places, strict=False))
                for i, at in stored.items():
                    (at + 4 * key).store(known[i])
                yield key, f.first_lanes(f.size("length") - key, f.lanes).where(x, fill)

        reductions = [i for i, step in enumerate(steps) if step.op in REDUCTIONS]
        for n, i in enumerate(reductions):
            is_max = steps[i].op == "reduce_max"
            start, combine = (-np.inf, IrValue.max) if is_max else (0.0, IrValue.__add__)
            total = f.variable(f.constant(start, F32, f.lanes))
            later = {self.softmax.results[0], *(steps[j].operands[0] for j in reductions[n + 1 :])}
            for _, x in along(steps[i].operands[0], later, start):
                total.set(combine(total.get(), x))
            self.known[i] = _typed(across(total.get(), combine), steps[i].dtype)
            self.settle()
        for key, x in along(self.softmax.results[0], set(), 0.0):
            (scores + 4 * key).store(x)


def _frontier(steps: tuple[RowStep, ...], wanted: set[int], done: set[int]) -> set[int]:
    """The `done` steps that are needed to compute the `wanted` ones."""
    rest = {x for i in wanted - done if steps[i].keyed for x in steps[i].operands}
    return wanted & done | (_frontier(steps, rest, done) if rest else set())


def start_of(f: Function, name: str, kind: ViewKind) -> Pointer:
    """Points to the first element of a `Located` array."""
    return f.buffer(f"{name}source") + f.buffer(f"{name}start").load(I64) * kind.dtype.itemsize


@functools.cache
def can_skip(isa: Isa, softmax: Softmax) -> bool:
    """Whether the steps are of a form in which keys can be shown to be masked."""
    f = Function(isa)
    row, any_key = _Row(f, softmax, f.size("row")), f.size("key")
    masked = row.masked(any_key, f.constant(0, F32))
    row.passes(f.buffer("scores"), any_key, any_key)
    return masked is not None and row.unharmed() is not None


def widen(span: Pointer, low: IrValue, high: IrValue, idle: Callable[[IrValue], IrValue]) -> None:
    """Widens the two int64 at `span` to hold every vector from `low` to `high` that is not idle."""
    f = span.f
    for end, start, step in ((span, low, f.lanes), (span + 8, high, -f.lanes)):
        edge, limit = f.variable(start), end.load(I64)
        going = f.variable(f.constant(1, BOOL))
        for _ in f.repeat(lambda: going.get() & ((limit - edge.get()) * step > 0)):  # noqa: B023
            going.set(idle(edge.get() + min(step, 0)))
            edge.set(going.get().where(edge.get() + step, edge.get()))
        end.store(edge.get())


@routine
def find_unmasked(f: Function, softmax: Softmax) -> None:
    """Widens `span` to the keys that `row` may see, given that no score is above `ceiling`."""
    row, ceiling = _Row(f, softmax, f.size("row")), f.buffer("ceiling").load(F32)
    masked = functools.partial(row.masked, ceiling=ceiling)
    widen(f.buffer("span"), f.constant(0, I64), f.size("end"), masked)  # type: ignore[arg-type]


@routine
def weigh(f: Function, softmax: Softmax) -> None:
    """Turns one row's `scores` into weights. Sets the byte `harmed` if other keys would matter."""
    row = _Row(f, softmax, f.size("row"))
    row.passes(f.buffer("scores"), f.size("low"), f.size("high"))
    for n, i in enumerate(softmax.results[1:]):
        (f.buffer(f"statistic{n}") + 4 * f.size("row")).store(row.known[i])
    if can_skip(f.isa, softmax):
        unharmed = row.unharmed()
        assert unharmed is not None
        with f.when(unharmed ^ 1):
            f.buffer("harmed").store(f.constant(1, U8))

"""Runs one test problem on a backend: makes its data, checks the result, and times it.

Programs are timed in turns, by the device's own clock where that can be read. A product of a few
rows takes microseconds, which is about what the host takes to start it.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.timing import Timing, race
from jaxquant.backends.base import Backend, Declined, Floats, Kernel, Quantized, Target
from jaxquant.backends.common.decoded import exact_in_bfloat16, level_bits
from jaxquant.backends.common.int8_form import block_length
from jaxquant.backends.pallas.kernels import MEMORY_BOUND_ROWS
from jaxquant.backends.tuning.cases import SAMPLE, Case
from jaxquant.backends.xla import Xla
from jaxquant.formats import Float, Format, Grid, codec, packing

# Hopper truncates sums of fp8 products to about 14 bits: 2**-13 for each of the 4 instructions
# before a sum moves to float32, and as much again within them.
_FP8_SUM_ERROR = 2.0**-10
# Past `_ALL_ROWS` rows, the host checks one in `_STRIPE - 1`. No tile has under `_STRIPE` rows.
_STRIPE, _ALL_ROWS = 32, 256
# Entries are read from a pool of this prime length, which compiles far sooner than a generator.
_POOL = 32749
# A few rows are timed on up to 4 copies of the weight in turn, enough to fill any cache.
_UNCACHED_BYTES, _MOST_COPIES = 2**28, 4
# How far two paths may differ: each rounds a term to bfloat16 at most twice, and then the result.
_APART = 6 * 2.0**-8
# Calls are timed in bursts, so that dispatch overlaps with work.
_ROUNDS, _BURST = 5, 4
_XLA = Xla()

# A compiled function with its arguments.
Program = functools.partial[list[Any]]
# Why a kernel was "declined", or its "fault", or what `Trial.speed` gives.
Outcome = dict[str, Any]


class NoKernel(Exception):
    """The backend declines a case."""


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """Enables 64-bit types, and turns off the settings that debug or restrict a program."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.check_tracer_leaks(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def side_by_side(fn: Callable[[Any], Any], items: Iterable[Any]) -> list[Future[Any]]:
    """Maps `fn` over items in threads, as compiling frees the GIL. Returns finished futures."""
    device = jax.config.jax_default_device

    def call(item: Any) -> Any:
        with plain_settings(), jax.default_device(device):
            return fn(item)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [pool.submit(call, item) for item in items]


def _values(x: Floats | Quantized, k: int) -> jax.Array:
    """The dequantized values of an operand of shape (1, rows, k), rounding it first if need be."""
    if isinstance(x, Floats):
        if x.format is None:
            return x.values
        codes, grid = codec.fit_and_encode(x.values, x.format)
        x = Quantized(x.format, codes, grid, packed=False)
    codes = packing.codes_of(x.codes, x.format.element, k) if x.packed else x.codes
    return codec.decode(codes, x.format, x.params, k)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(case: Case, side: int) -> tuple[Any, jax.Array, jax.Array]:
    """Makes a test operand: as a backend takes it, as floats, and its rounded values, (rows, k)."""
    format, shape = case.formats[side], (1, (case.m, case.n)[side], case.k)
    pool = np.random.default_rng(side).normal(size=_POOL)
    row, term = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (1, 2))
    place = (row % _POOL * 7919 + term) % _POOL
    x = jnp.asarray(pool, jnp.promote_types(case.dtype, "float32"))[place]
    # Sums of mixed signs stay small, and would hide an accumulator that has too few bits.
    x = jnp.where(row % 2 == 0, jnp.abs(x), x) * (1 + row % 3).astype(x.dtype)
    if format and isinstance(format.element, Float):
        # Which way a tie goes rests on a division's last bit, so these start on their levels.
        x = _values(Floats(format, x), case.k)
    x = lax.optimization_barrier(x.astype(case.dtype))
    floats = x[0].T if side and not case.prepared else x[0]
    operand: Any = Floats(format, floats)
    if side and format and case.prepared:
        codes, grid = codec.fit_and_encode(x, format)
        operand = Quantized(format, packing.pack(codes, format.bits), grid, packed=True)
    return operand, floats, _values(Floats(format, x), case.k)[0]


def run(case: Case, backend: Backend, target: Target, lhs: Any, rhs: Any) -> Any:
    """Traces a case on a backend, with 64-bit types enabled. Raises `NoKernel`."""
    c = case.contraction
    if case.job == "product":
        answer: Any = backend.matmul(c, lhs, rhs, target)
    elif case.job == "quantizer":
        answer = backend.quantizer(c, 0, lhs, target)
    else:
        answer = backend.ozaki(c, case.config(target), target)
    if isinstance(answer, Declined):
        raise NoKernel(answer.reason)
    if isinstance(answer, Kernel):
        return answer.run(lhs, rhs) if case.job == "product" else answer.run(lhs)
    a, b = (answer.split(x.values, side) for side, x in enumerate((lhs, rhs)))
    return answer.join([answer.multiply(a.planes[0], b.planes[0])], a, b)


def operand_types(case: Case) -> list[Any]:
    """The operands that `run` takes, as shapes."""
    return [_draw.eval_shape(case, side)[0] for side in (0, 1)]


def _copies(case: Case, rhs: Any) -> int:
    size = sum(x.nbytes for x in jax.tree.leaves(rhs))
    return min(-(-_UNCACHED_BYTES // size), _MOST_COPIES) if case.m < case.n else 1


@dataclasses.dataclass(eq=False)
class Trial:
    """A case with its data, for use under `plain_settings`. If `timed`, weights miss the cache."""

    case: Case
    target: Target
    timed: bool = False
    _programs: dict[Backend, Program] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        (self._lhs, self._x, self._a), (rhs, w, self._b) = (_draw(self.case, s) for s in (0, 1))
        self._copies = _copies(self.case, rhs) if self.timed else 1
        self._rhs, self._w = (
            [x, *(jax.tree.map(jnp.copy, x) for _ in range(self._copies - 1))] for x in (rhs, w)
        )

    def program(self, backend: Backend) -> Program:
        """Compiles the case, once. The program returns a result for each copy of the weight."""
        if backend not in self._programs:
            one = functools.partial(run, self.case, backend, self.target)
            self._programs[backend] = _compiled(one, self._lhs, self._rhs)
        return self._programs[backend]

    def fault(self, backend: Backend) -> str | None:
        """What is wrong with a backend's result, if anything."""
        case, result = self.case, self.program(backend)()[0]
        if case.job == "quantizer":
            wrong = np.asarray(_values(result, case.k))[0] != np.asarray(self._a)
            return _counted(wrong, "the codec's")
        got = np.asarray(result)
        if case.job != "product":
            # Ozaki's bits are the same on every backend, and so is what its guard refuses.
            theirs = np.asarray(self.program(_XLA)()[0])
            if fault := _counted((got != theirs) & ~(np.isnan(got) & np.isnan(theirs)), "XLA's"):
                return fault
        rows, exact, bound = self._reference
        error = np.abs(got[rows].astype(np.float64) - exact)
        return _counted(~(error <= bound) if case.job == "product" else error > bound, "the host's")

    @functools.cached_property
    def _reference(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Some rows, NumPy's float64 product for them, and how far a kernel may be from it."""
        case, rows = self.case, np.arange(self.case.m)
        if case.m > _ALL_ROWS:
            rows = np.append(np.arange(0, case.m, _STRIPE - 1), case.m - 1)
        a, b = np.asarray(self._a)[rows].astype(np.float64), np.asarray(self._b, np.float64)
        exact, norms = a @ b.T, np.outer(*(np.linalg.norm(x, axis=1) for x in (a, b)))
        # The norms bound the sum of the terms' magnitudes, and K roundings of either sign err by
        # about the root of K. An offset that is folded in makes terms some 4 times as large.
        wide = case.dtype == np.float64 and case.job != "product"
        unit = 2.0 ** -case.config(self.target).precision if wide else 2.0**-24
        offsets = [f for f in case.formats if f and (f.offset or (f.integer and f.integer.shift))]
        error = (np.sqrt(case.k) + 8) * unit * 4 ** len(offsets)
        if all(case.formats) and any(isinstance(f.element, Float) for f in case.formats if f):
            error = error if self.target.platform != "cuda" else _FP8_SUM_ERROR
        if case.dtype == jnp.bfloat16 and case.job == "product":
            # A kernel may then round a table's levels, and block-scaled rows, to bfloat16.
            # A GPU's may instead round the scales and the values of fp8, or of short blocks.
            lhs, rhs = case.formats
            assert rhs is not None
            count = bool(lhs and not exact_in_bfloat16(lhs, case.k)) + (level_bits(rhs) > 8)
            short = case.m > 2 and (block_length(rhs, case.k, "floats") or 512) * rhs.bits < 512
            if self.target.platform == "cuda" and (short or isinstance(rhs.element, Float)):
                count = 2
            error += 2.0**-8 * count * (case.m <= MEMORY_BOUND_ROWS or not lhs)
        return rows, exact, error * norms + float(jnp.finfo(case.dtype).eps) * np.abs(exact)

    @functools.cached_property
    def _native(self) -> Program:
        dims, narrow = self.case.contraction.dimension_numbers, self.case.dtype.itemsize == 2
        precision = None if narrow else lax.Precision.HIGHEST
        return _compiled(lambda x, w: lax.dot_general(x, w, dims, precision), self._x, self._w)

    def speed(self, backend: Backend) -> Outcome:
        """Its milliseconds, its speed-up over XLA's path and the native product, and the clock."""
        programs = {"ms": self.program(backend), "xla": self.program(_XLA)}
        programs |= {} if self.case.job == "quantizer" else {"native": self._native}
        found = by_device(programs, self.target)
        times = found or by_host(programs, self.target)
        ours = times.pop("ms")
        ratios = {name: ours.speedup_over(other) for name, other in times.items()}
        whose = "device" if found else "host"
        return {"ms": ours.median * 1e3 / self._copies, **ratios, "clock": whose}


def by_host(programs: Mapping[str, Program], target: Target) -> dict[str, Timing]:
    """The seconds of one call, as the host sees them."""
    burst = 1 if target.one_cpu else _BURST
    bursts = {name: lambda f=f: [f() for _ in range(burst)] for name, f in programs.items()}
    times = race(bursts, _ROUNDS)  # type: ignore[arg-type]
    return {name: Timing(tuple(x / burst for x in t.samples)) for name, t in times.items()}


def by_device(programs: Mapping[str, Program], target: Target) -> dict[str, Timing] | None:
    """The seconds that one call's kernels take, or None without NVIDIA's profiling library.

    A process can have only one profiler, so this is for a process of our own.
    """
    if target.platform != "cuda":
        return None
    # The library may be missing, or forbidden to this user. Then it may also see no kernels.
    with contextlib.suppress(ImportError, RuntimeError, TypeError):
        from jax.experimental.mosaic.gpu.profiler import Cupti

        def seconds(f: Program) -> float:
            _, times = Cupti(finalize=False).measure(f.func, iterations=_BURST)(*f.args)
            return sum(times) / _BURST / 1e3

        turns = [{name: seconds(f) for name, f in programs.items()} for _ in range(_ROUNDS)]
        return {name: Timing(tuple(turn[name] for turn in turns)) for name in programs}
    return None


def _compiled(fn: Callable[..., Any], lhs: Any, copies: list[Any]) -> Program:
    program = jax.jit(lambda lhs, copies: [fn(lhs, rhs) for rhs in copies])
    return functools.partial(program.lower(lhs, copies).compile(), lhs, copies)


def _counted(wrong: np.ndarray, whose: str) -> str | None:
    return f"{wrong.sum()} of {wrong.size} entries differ from {whose}" if wrong.any() else None


def describe(error: BaseException) -> str:
    """One line for an error that a kernel raised."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@plain_settings()
def outcome(trial: Callable[[], Trial], backend: Backend) -> Outcome:
    """Makes a trial, checks a backend on it, and then times it if the trial is `timed`."""
    try:
        if fault := (made := trial()).fault(backend):
            return {"fault": fault}
        return made.speed(backend) if made.timed else {}
    except NoKernel as reason:
        return {"declined": str(reason)}
    except Exception as error:  # Whatever keeps a kernel from running is its verdict.
        return {"fault": describe(error)}


class _Sample(Trial):
    """Integer rows that peak at 127 are their own codes, so this trial compiles only the kernel."""

    def __post_init__(self) -> None:
        rng, format = np.random.default_rng(0), Format.parse("int8")
        x, w = (rng.integers(-127, 128, (n, SAMPLE.k), np.int8) for n in (SAMPLE.m, SAMPLE.n))
        x[:, 0] = 127
        arrays: Any = x.astype(np.float32), w[None], np.ones((1, SAMPLE.n, 1), np.float32)
        self._lhs = Floats(format, arrays[0])
        self._rhs = [Quantized(format, arrays[1], Grid(arrays[2]), packed=True)]
        self._reference = np.arange(SAMPLE.m), x.astype(int) @ w.T, np.zeros(())


def takes_sample(backend: Backend, target: Target) -> bool:
    """Whether the backend has a kernel for `SAMPLE`, as `check` asks for it."""
    made = _Sample(SAMPLE, target)
    return isinstance(backend.matmul(SAMPLE.contraction, made._lhs, made._rhs[0], target), Kernel)


def check(case: Case, backend: Backend, target: Target) -> str | None:
    """What is wrong with a backend on the small cases of this one's family, if anything."""

    def compiled(small: Case) -> Trial:
        (trial := Trial(small, target)).program(backend)
        return trial

    if case is SAMPLE:
        trials: list[Callable[[], Trial]] = [lambda: _Sample(case, target)]
    else:
        trials = [future.result for future in side_by_side(compiled, case.small(target))]
    declined = []
    for result in (outcome(trial, backend) for trial in trials):
        if "fault" in result:
            return result["fault"]
        declined.append(result.get("declined"))
    return f"it declines the small cases: {declined[0]}" if all(declined) else None


@plain_settings()
def speedup(case: Case, backend: Backend, target: Target) -> float:
    """A backend's speed over XLA's on a large case, at little cost in compiling and in memory.

    Its operands repeat those of a small case. Raises `ArithmeticError` if the products differ.
    """
    small = [_draw(case.small(target)[0], side)[0] for side in (0, 1)]
    host = jax.tree.map(lambda x, like: np.resize(x, like.shape), small, operand_types(case))
    lhs = jax.device_put(host[0])
    copies = [jax.device_put(host[1], may_alias=False) for _ in range(_copies(case, host[1]))]
    runs = (functools.partial(run, case, each, target) for each in (backend, _XLA))
    futures = side_by_side(lambda one: _compiled(one, lhs, copies), runs)
    programs = {"ours": futures[0].result(), "xla": futures[1].result()}
    if case.job == "product":  # A kernel may cut up so large a product in other ways.
        ours, theirs = (np.asarray(program()[0], np.float32) for program in programs.values())
        if fault := _counted(~(np.abs(ours - theirs) <= _APART * np.abs(theirs).max()), "XLA's"):
            raise ArithmeticError(fault)
    times = by_host(programs, target)
    return times["ours"].speedup_over(times["xla"])

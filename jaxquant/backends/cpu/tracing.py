"""Turns the library's own elementwise JAX functions into vector instructions.

This is how a kernel rounds, scales and decodes any format with the bits that XLA gives: both run
the same definitions. A function is traced on tiny arrays, and each entry of those stands for a
whole vector.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant.backends.cpu.floats import FP8, convert
from jaxquant.backends.cpu.ir import F32, F64, IrValue
from jaxquant.jaxprs.bodies import call_of
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.primitives import UNCHANGING


def _convert(x: IrValue, dtype: Any) -> IrValue:
    dtype = np.dtype(dtype)
    if dtype in FP8 and x.dtype != dtype:
        return traced(FP8[dtype].encode, convert(x, F32)).view(dtype)
    return convert(x, dtype)


def _round(x: IrValue, rounding_method: Any) -> IrValue:
    return x.apply("roundeven" if rounding_method.name == "TO_NEAREST_EVEN" else "round")


ELEMENTWISE: dict[str, Callable[..., IrValue]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "xor", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda x: x ^ (1 if x.dtype.kind == "b" else -1),
    "eq": IrValue.equals,
    "ne": IrValue.differs,
    "min": IrValue.min,
    "max": IrValue.max,
    "abs": lambda x: x.apply("fabs") if x.dtype in (F32, F64) else x.max(0 - x),
    "neg": lambda x: x.f.emit(f"fneg {x}", x.dtype, x.lanes) if x.dtype in (F32, F64) else 0 - x,
    **{op: operator.methodcaller("apply", op) for op in ("sqrt", "floor", "ceil", "trunc")},
    "square": lambda x: x * x,
    "clamp": lambda low, x, high: x.max(low).min(high),
    "is_finite": lambda x: x.apply("fabs") < np.inf,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": operator.rshift,
    "shift_right_logical": lambda x, n: (x.view(np.dtype(f"u{x.dtype.itemsize}")) >> n).view(
        x.dtype
    ),
    "select_n": lambda which, no, yes: which.where(yes, no),
    **dict.fromkeys(UNCHANGING, lambda x: x),
}
# The primitives that need one of their parameters.
_WITH_PARAMETER: dict[str, tuple[Callable[..., IrValue], str]] = {
    "convert_element_type": (_convert, "new_dtype"),
    "bitcast_convert_type": (lambda x, dtype: x.view(np.dtype(dtype)), "new_dtype"),
    "round": (_round, "rounding_method"),
    "integer_pow": (lambda x, y: functools.reduce(operator.mul, [x] * y), "y"),
}
_REDUCTIONS = {"max": IrValue.max, "min": IrValue.min, "sum": operator.add, "or": operator.or_}


def _each(fn: Callable[..., Any], *arrays: Any) -> np.ndarray:
    entries = np.broadcast(*arrays)
    return np.array([fn(*each) for each in entries], object).reshape(entries.shape)


def _apply(eqn: Equation, args: Sequence[np.ndarray]) -> list[np.ndarray]:
    name, p = eqn.primitive.name, eqn.params
    shape = eqn.outvars[0].aval.shape
    if name in ELEMENTWISE:
        return [_each(ELEMENTWISE[name], *args)]
    if name in _WITH_PARAMETER:
        rule, key = _WITH_PARAMETER[name]
        return [_each(lambda x: rule(x, p[key]), *args)]
    if name in ("reshape", "squeeze"):
        return [args[0].reshape(shape)]
    if name == "broadcast_in_dim":
        sizes = dict(zip(p["broadcast_dimensions"], args[0].shape, strict=True))
        aligned = args[0].reshape([sizes.get(a, 1) for a in range(len(shape))])
        return [np.broadcast_to(aligned, shape)]
    if name.removeprefix("reduce_") in _REDUCTIONS:
        combine = np.frompyfunc(_REDUCTIONS[name.removeprefix("reduce_")], 2, 1)
        result = args[0]
        for axis in sorted(p["axes"], reverse=True):
            result = np.array(combine.reduce(result, axis), object)
        return [result]
    if name == "optimization_barrier":
        return list(args)
    raise NotImplementedError(f"The CPU kernels have no rule for JAX's primitive {name}.")


@functools.cache
def _trace(fn: Callable[..., Any], tree: Any, types: Any, static: Any) -> tuple[Program, Any]:
    shapes = tree.unflatten([jax.ShapeDtypeStruct(*type) for type in types])
    trace = jax.make_jaxpr(functools.partial(fn, **dict(static)), return_shape=True)
    program, result = trace(*shapes)
    return Program.of(program), jax.tree.structure(result)


class Staged:
    """A traced function, emitted in two stages to hoist loop invariants.

    If `late`, its last argument is a placeholder for one in an inner loop. All that does not depend
    on it is emitted at once, and kept in `early`. A deferred value is a pair: its step, and its
    index in that step's results.
    """

    def __init__(self, fn: Callable[..., Any], args: Any, late: bool, **static: Any) -> None:
        leaves, tree = jax.tree.flatten(args)
        arrays = [np.array(x, object) for x in leaves]
        types = tuple((x.shape, x.flat[0].dtype) for x in arrays)
        program, self._tree = _trace(fn, tree, types, tuple(static.items()))
        self._f, self._waiting = arrays[0].flat[0].f, list[tuple[Equation, list[Any]]]()
        self._outputs = self._write(program, [*arrays[:-1], (0, 0)] if late else arrays)
        used = [x for _, operands in self._waiting for x in operands] + self._outputs
        self._known = {id(x): x for x in used if isinstance(x, np.ndarray)}
        self.early = [v for x in self._known.values() for v in x.flat if v.lanes]

    def _write(self, program: Program, args: Sequence[Any]) -> list[Any]:
        """Emits the steps whose operands are known, inlining calls, and defers the others."""

        def step(eqn: Equation, operands: list[Any]) -> list[Any]:
            if body := call_of(eqn):
                return self._write(body, operands)
            if all(isinstance(x, np.ndarray) for x in operands):
                return _apply(eqn, operands)
            self._waiting.append((eqn, operands))
            return [(len(self._waiting), i) for i in range(len(eqn.outvars))]

        def constant(x: Any, atom: Any) -> np.ndarray:
            dtype = atom.aval.dtype
            return _each(lambda v: self._f.constant(v, dtype), np.asarray(x, dtype))

        return list(map(program.propagate(args, step, constant), program.jaxpr.outvars))

    def __call__(self, last: IrValue | None = None, early: Sequence[IrValue] | None = None) -> Any:
        """Emits the deferred steps on `last`. Any `early` given replaces the hoisted values."""
        rest, late = iter(self.early if early is None else early), [[np.array(last, object)]]
        env = {k: _each(lambda v: next(rest) if v.lanes else v, x) for k, x in self._known.items()}

        def read(values: list[Any]) -> list[np.ndarray]:
            return [late[x[0]][x[1]] if isinstance(x, tuple) else env[id(x)] for x in values]

        for eqn, operands in self._waiting:
            late.append(_apply(eqn, read(operands)))
        return self._tree.unflatten([x.item() if x.size == 1 else x for x in read(self._outputs)])


def traced(fn: Callable[..., Any], *args: Any, **static: Any) -> Any:
    """Emits `fn(*args, **static)`, for pytrees of `IrValue`s or of NumPy arrays of them."""
    return Staged(fn, args, late=False, **static)()

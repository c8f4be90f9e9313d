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
from jaxquant.backends.cpu.ir import F32, F64, Function, IrValue
from jaxquant.jaxprs.bodies import call_of
from jaxquant.jaxprs.compat import Equation, Program


def _convert(x: IrValue, dtype: Any) -> IrValue:
    dtype = np.dtype(dtype)
    if dtype in FP8 and x.dtype != dtype:
        return traced(FP8[dtype].encode, convert(x, F32)).view(dtype)
    return convert(x, dtype)


def _absolute(x: IrValue) -> IrValue:
    return x.apply("fabs") if x.dtype in (F32, F64) else x.max(0 - x)


def _negative(x: IrValue) -> IrValue:
    return x.f.emit(f"fneg {x}", x.dtype, x.lanes) if x.dtype in (F32, F64) else 0 - x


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
    "abs": _absolute,
    "neg": _negative,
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
    # The last two appear under a mesh.
    **dict.fromkeys(("copy", "stop_gradient", "reshard", "pvary"), lambda x: x),
}
# Those that need one of their parameters.
_WITH_PARAMETER: dict[str, tuple[Callable[..., IrValue], str]] = {
    "convert_element_type": (_convert, "new_dtype"),
    "bitcast_convert_type": (lambda x, dtype: x.view(np.dtype(dtype)), "new_dtype"),
    "round": (_round, "rounding_method"),
    "integer_pow": (lambda x, y: functools.reduce(operator.mul, [x] * y), "y"),
}
_REDUCTIONS = {"max": IrValue.max, "min": IrValue.min, "sum": operator.add, "or": operator.or_}


def _each(fn: Callable[..., Any], *arrays: Any) -> np.ndarray:
    arrays = tuple(np.broadcast_arrays(*arrays))
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = fn(*(x[index] for x in arrays))
    return result


def _apply(f: Function, eqn: Equation, args: Sequence[np.ndarray]) -> list[np.ndarray]:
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


def _flat(program: Program, args: Sequence[Any], steps: list[Any]) -> list[Any]:
    """Appends a program's equations to `steps`, inlining calls. Values are numbered as they come.

    Returns the results: numbers of values, or constants.
    """

    def record(eqn: Equation, operands: list[Any]) -> list[Any]:
        if body := call_of(eqn):
            return _flat(body, operands, steps)
        steps.append((eqn, operands))
        return [(len(steps) - 1, i) for i in range(len(eqn.outvars))]

    return program.evaluate(args, record, lambda x: np.asarray(x, jax.typeof(x).dtype))


@functools.cache
def _trace(fn: Callable[..., Any], tree: Any, types: Any, static: Any) -> tuple[Any, Any, Any]:
    shapes = tree.unflatten([jax.ShapeDtypeStruct(*type) for type in types])
    trace = jax.make_jaxpr(functools.partial(fn, **dict(static)), return_shape=True)
    (program, result), steps = trace(*shapes), list[Any]()
    outputs = _flat(Program.of(program), [(-1, i) for i in range(len(types))], steps)
    return steps, outputs, jax.tree.structure(result)


class Staged:
    """A traced function. If `late`, its last argument only stands for one in an inner loop.

    All that does not depend on that argument is written at once, and kept in `early`.
    """

    def __init__(self, fn: Callable[..., Any], args: Any, late: bool, **static: Any) -> None:
        leaves, tree = jax.tree.flatten(args)
        arrays = [np.array(x, object) for x in leaves]
        types = tuple((x.shape, x.flat[0].dtype) for x in arrays)
        self._steps, self._outputs, self._tree = _trace(fn, tree, types, tuple(static.items()))
        self._f, self._last = arrays[0].flat[0].f, (-1, len(arrays) - 1)
        self._known = {(-1, i): x for i, x in enumerate(arrays[:-1] if late else arrays)}
        self._waiting = self._run(self._known, range(len(self._steps)))
        used = [x for i in self._waiting for x in self._steps[i][1]] + self._outputs
        keys = dict.fromkeys(x for x in used if isinstance(x, tuple) and x in self._known)
        self._known = {key: self._known[key] for key in keys}
        self.early = [v for x in self._known.values() for v in x.flat if v.lanes]

    def _read(self, env: dict[Any, np.ndarray], x: Any) -> np.ndarray:
        return env[x] if isinstance(x, tuple) else _each(lambda v: self._f.constant(v, x.dtype), x)

    def _run(self, env: dict[Any, np.ndarray], numbers: Sequence[int]) -> list[int]:
        """Writes the steps whose operands are known, and returns the others."""
        waiting = []
        for number in numbers:
            eqn, operands = self._steps[number]
            if any(isinstance(x, tuple) and x not in env for x in operands):
                waiting.append(number)
                continue
            results = _apply(self._f, eqn, [self._read(env, x) for x in operands])
            env.update({(number, i): x for i, x in enumerate(results)})
        return waiting

    def __call__(self, last: IrValue | None = None, early: Sequence[IrValue] | None = None) -> Any:
        """The results, with other values in place of `early` if they are given."""
        rest = iter(self.early if early is None else early)
        env = {k: _each(lambda v: next(rest) if v.lanes else v, x) for k, x in self._known.items()}
        if last is not None:
            env[self._last] = np.array(last, object)
        self._run(env, self._waiting)
        results = (self._read(env, x) for x in self._outputs)
        return self._tree.unflatten([x.item() if x.size == 1 else x for x in results])


def traced(fn: Callable[..., Any], *args: Any, **static: Any) -> Any:
    """`fn(*args, **static)`, for pytrees of values, or of NumPy arrays of values."""
    return Staged(fn, args, late=False, **static)()

"""Refuses float64 NumPy data that JAX would cut to float32 before a precise product sees it.

With 64-bit types off, JAX makes that cut in silence. Scalars pass, as Python's own floats do.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Program


def _is_cut(x: Any) -> bool:
    if not issubclass(type(x), np.ndarray) or not x.ndim or x.dtype.char not in "dD":
        return False
    with np.errstate(over="ignore"):
        return not np.array_equal(x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), x, True)


def _refusal(what: str, x: np.ndarray) -> ValueError:
    return ValueError(
        f"{what} a {x.dtype} NumPy array of shape {x.shape}, but 64-bit types are off, so JAX "
        "would change its values before any product. Call "
        "jax.config.update('jax_enable_x64', True) first, or cast the array to 32 bits yourself."
    )


def check_arguments(arguments: Any) -> None:
    """Raises if a pytree holds such data."""
    if not jax.config.read("jax_enable_x64"):
        for x in filter(_is_cut, jax.tree.leaves(arguments)):
            raise _refusal("An argument is", x)


def _constants(program: Program) -> Iterator[np.ndarray]:
    atoms = (x for eqn in program.jaxpr.eqns for x in eqn.invars)
    for x in (*program.consts, *(getattr(atom, "val", None) for atom in atoms)):
        if isinstance(x, np.ndarray) and x.ndim and x.dtype.kind in "fc":
            yield x
    for eqn in program.jaxpr.eqns:
        for inner in compat.programs_in(eqn):
            yield from _constants(inner)


def check_constants(program: Program, trace_again: Callable[[], Program]) -> None:
    """Raises if a traced function closes over such data, or makes it."""
    cut = {id(x) for x in _constants(program)}
    if jax.config.read("jax_enable_x64") or not cut:
        return
    # JAX remembers how it converted each live array, by a weak reference to it, and gives that
    # answer again even with 64-bit types on. Those references lead back to the originals.
    live = (x() for x in gc.get_objects() if type(x) is weakref.ref)
    originals: list[Any] = [
        x
        for x in filter(_is_cut, live)
        if cut & set(map(id, _constants(Program.of(jax.make_jaxpr(lambda x=x: jax.lax.neg(x))()))))
    ]
    # Tracing again shows the others. A function may well fail with 64-bit types on.
    with contextlib.suppress(Exception), jax.enable_x64(True):
        originals += _constants(trace_again())
    for x in filter(_is_cut, originals):
        raise _refusal("The function uses", x)

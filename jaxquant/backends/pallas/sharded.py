"""Runs a kernel on each device's part of a product, under a `jit` over several devices.

The compiler is told that the kernel is a contraction, so shardings flow through it as through the
native product. Once it has chosen them, it asks for the program of one device.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxquant.backends.devices import mesh_of
from jaxquant.contraction import Contraction

Arrays = Sequence[jax.Array]
# Takes one device's `Contraction`, its parts of both sides' arrays, and the axes of the mesh that
# split K, over which it must add up its sums.
Local = Callable[[Contraction, Arrays, Arrays, tuple[str, ...]], jax.Array]


def unmerged(c: Contraction) -> Contraction:
    """`c` with its contracted axes merged into a last one. Others may be sharded, so stay apart."""
    c = c.grouped(0).grouped(1)
    lhs, rhs = ((*c.shape(side)[: -len(c.contracted(side)) or None], c.k) for side in (0, 1))
    dims = ((len(lhs) - 1,), (len(rhs) - 1,)), c.dimension_numbers[1]
    return Contraction(lhs, rhs, dims, c.dtype)


def merged(c: Contraction, x: jax.Array, side: int) -> jax.Array:
    """Reshapes one device's shard of an array with K last to (batch, rows, -1)."""
    return x.reshape(*c.matrix_shape(side)[:2], -1)


def product(
    c: Contraction, local: Local, lhs: Arrays, rhs: Arrays, whole_k: bool = False
) -> jax.Array:
    """Runs `local` on each device's part of `c`. Arrays and result may have further leading axes.

    `lhs` and `rhs` hold arrays that end with that side's axes. Along K they may be shorter, as
    packed codes and scales are, and any axis may have size 1. `whole_k` forbids splitting K, as a
    short last block does.
    """
    return _sharded_p.bind(*lhs, *rhs, split=_Split(c, local, len(lhs), whole_k))


def by_weight(
    c: Contraction, side: int, fn: Callable[..., jax.Array], arrays: Arrays, unit: int | None
) -> jax.Array:
    """Runs `fn(rows, *weight)`, a (batch, M, N) product, on each device's shard of `arrays`.

    The weight is on `side`. K splits only at multiples of `unit`, which is None on one device.
    """

    def oriented(c: Contraction, total: jax.Array) -> jax.Array:
        return (total if side else total.swapaxes(1, 2)).reshape(c.out_shape)

    def local(c: Contraction, lhs: Arrays, rhs: Arrays, summed: tuple[str, ...]) -> jax.Array:
        [rows], weight = (lhs, rhs) if side else (rhs, lhs)
        total = oriented(c, fn(merged(c, rows, 1 - side), *(merged(c, x, side) for x in weight)))
        return lax.psum(total, summed)

    if unit is None:
        return oriented(c, fn(*arrays))
    lhs, rhs = (arrays[:1], arrays[1:]) if side else (arrays[1:], arrays[:1])
    return product(c, local, lhs, rhs, c.k % unit > 0)


@dataclasses.dataclass(frozen=True, eq=False)
class _Split:
    c: Contraction
    local: Local
    lefts: int
    whole_k: bool

    def run(self, c: Contraction, summed: tuple[str, ...], *arrays: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return self.local(c, arrays[: self.lefts], arrays[self.lefts :], summed)

    def names(self, side: int) -> list[str]:
        """A name for each axis of a side, which the other side and the result share."""
        groups = zip("b" + "mn"[side] + "k", self.c.groups(side), strict=True)
        found = {axis: f"{letter}{i}" for letter, axes in groups for i, axis in enumerate(axes)}
        return [found[axis] for axis in sorted(found)]

    def factors(self, shapes: Sequence[tuple[int, ...]]) -> list[list[str | None]]:
        """The name of each axis of the arrays, and then of the result; None if unsplittable."""
        c, sides = self.c, [self.names(side) for side in (0, 1)]
        result = [sides[0][a] for a in c.batch(0) + c.free(0)] + [sides[1][a] for a in c.free(1)]
        each = [sides[i >= self.lefts] for i in range(len(shapes) - 1)] + [result]
        return [
            [
                None if size == 1 or (self.whole_k and name and name[0] == "k") else name
                for size, name in zip(shape, [None] * (len(shape) - len(own)) + own, strict=True)
            ]
            for shape, own in zip(shapes, each, strict=True)
        ]

    def pieces(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """For each axis name, the largest number of equal shards into which it can be split."""
        most: dict[str, int] = {}
        for shape, names in zip(shapes, self.factors(shapes), strict=True):
            for size, name in zip(shape, names, strict=True):
                if name:
                    most[name] = math.gcd(most.get(name, 0), size)
        return most

    def rule(self, shapes: Sequence[tuple[int, ...]]) -> tuple[str, dict[str, Any]]:
        """The Shardy sharding rule. An axis is its name's `pieces` times an unsplit remainder."""
        most, terms = self.pieces(shapes), []
        rests: dict[str, int] = {}
        for shape, names in zip(shapes, self.factors(shapes), strict=True):
            words = []
            for size, name in zip(shape, names, strict=True):
                count = most[name] if name else 1
                if name and count == size:
                    words.append(name)
                    continue
                rests[rest := f"r{len(rests)}"] = size // count
                words.append(rest if count == 1 else f"({name} {rest})")
            terms.append(" ".join(words))
        alone = {word for term in terms for word in term.split()}
        sizes = {name: n for name, n in (most | rests).items() if n > 1 and name not in alone}
        summed = tuple(name for name, n in most.items() if name[0] == "k" and n > 1)
        options = {"reduction_factors": summed, "need_replication_factors": tuple(rests), **sizes}
        return f"{', '.join(terms[:-1])} -> {terms[-1]}", options

    def partition(self, mesh: Any, arrays: Sequence[Any], result: Any) -> tuple[Any, ...]:
        """Assigns each mesh axis to one axis name, so that as little data as possible moves."""
        everything = [*arrays, result]
        shapes = [x.shape for x in everything]
        factors, most = self.factors(shapes), self.pieces(shapes)

        def wishes(i: int) -> list[tuple[str, tuple[str, ...]]]:
            pairs = zip(factors[i], everything[i].sharding.spec, strict=False)
            return [(n, a if isinstance(a, tuple) else (a,)) for n, a in pairs if n and a]

        # K stays split if both sides have it so. Then come the result, and the larger side.
        lhs, rhs = wishes(0), wishes(self.lefts)
        sides = rhs + lhs if math.prod(shapes[0]) < math.prod(shapes[self.lefts]) else lhs + rhs
        chosen: dict[str, tuple[str, ...]] = {}
        for name, axes in [wish for wish in lhs if wish in rhs] + wishes(-1) + sides:
            free = tuple(axis for axis in axes if axis not in sum(chosen.values(), ()))
            if name not in chosen and free and most[name] % _size(mesh, free) == 0:
                chosen[name] = free
        # A split of K whose axes are taken moves to an idle one, which is cheaper than a gather.
        for name, axes in sides:
            count, used = _size(mesh, axes), sum(chosen.values(), ())
            idle = [a for a, size in mesh.shape.items() if a not in used and size == count]
            if name[0] == "k" and name not in chosen and idle and most[name] % count == 0:
                chosen[name] = (idle[0],)
        *placed, out = (
            NamedSharding(mesh, PartitionSpec(*(chosen.get(name or "") for name in names)))
            for names in factors
        )
        left, right = (
            tuple(
                size // _size(mesh, chosen.get(name, ()))
                for size, name in zip(self.c.shape(side), self.names(side), strict=True)
            )
            for side in (0, 1)
        )
        c = dataclasses.replace(self.c, lhs_shape=left, rhs_shape=right)
        summed = sum((axes for name, axes in chosen.items() if name[0] == "k"), ())
        return mesh, functools.partial(self.run, c, summed), out, tuple(placed)


def _size(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _abstract_eval(*avals: Any, split: _Split) -> Any:
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals)
    result = jax.eval_shape(functools.partial(split.run, split.c, ()), *shapes)
    return jax.core.ShapedArray(result.shape, result.dtype)


def _lower(ctx: Any, *operands: Any, split: _Split) -> Any:
    # JAX gives a rule the program's devices only if its primitive always needs them, which would
    # stop every export. Only their number and the mesh's shape matter here.
    axes, mesh = ctx.module_context.axis_context, mesh_of(ctx)
    assert isinstance(mesh, AbstractMesh)
    devices = (jax.local_devices()[0],) * mesh.size
    axes = dataclasses.replace(axes, device_assignment=devices, abstract_mesh=mesh)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))
    out = ctx.avals_out[0]

    @custom_partitioning
    def whole(*arrays: jax.Array) -> jax.Array:
        return lax.full(out.shape, np.zeros((), out.dtype))  # Only its type is used.

    rule, options = split.rule([x.shape for x in (*ctx.avals_in, out)])
    whole.def_partition(split.partition, sharding_rule=rule, **options)
    return mlir.lower_fun(whole, multiple_results=False)(ctx, *operands)


_sharded_p = Primitive("jaxquant_sharded")
_sharded_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_sharded_p, _lower)

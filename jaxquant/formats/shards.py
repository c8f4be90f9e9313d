"""Carries an array's sharding over to its codes and scales, and back.

Each stored axis is split over the mesh axes of the original axes that it is made of. If those do
not divide an array, such as three scales a row over four devices, it is replicated along that axis.
So blocks need not line up with shards.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from jaxquant._util.types import PyTree
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared

MeshAxes = tuple[str, ...]


def sharding_of(x: object) -> NamedSharding | None:
    """How an array lies on a mesh of several devices, as far as that is known."""
    if isinstance(x, jax.core.Tracer):
        sharding = jax.typeof(x).sharding
        return sharding if any(sharding.spec) else None
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1 else None


def _names(sharding: NamedSharding, rank: int) -> list[MeshAxes]:
    entries: list[Any] = [*sharding.spec, *[None] * rank][:rank]
    return [e if isinstance(e, tuple) else (e,) * isinstance(e, str) for e in entries]


def _count(like: NamedSharding, names: MeshAxes) -> int:
    return math.prod(like.mesh.shape[name] for name in names)


def _with(like: NamedSharding, names: list[MeshAxes]) -> NamedSharding:
    return like.update(spec=PartitionSpec(*(n[0] if len(n) == 1 else n or None for n in names)))


def _originals(layout: Layout) -> list[list[int]]:
    """For each stored axis, the original axes whose most significant digit lies in it."""
    ends = {a: math.prod(layout.shape[a:]) for a, size in enumerate(layout.shape) if size != 1}
    return [
        [a for size, stride in digits for a, end in ends.items() if stride < end <= size * stride]
        for digits in layout.axes
    ]


def _stored_names(layout: Layout, sharding: NamedSharding) -> list[MeshAxes]:
    names = _names(sharding, len(layout.shape))
    return [sum((names[a] for a in axes), ()) for axes in _originals(layout)]


def stored_shardings(prepared: Prepared, sharding: NamedSharding) -> PyTree:
    """A pytree of shardings for the arrays of `prepared`, given the `sharding` of its floats."""
    names = _stored_names(prepared.layout, sharding)

    def one(path: KeyPath, x: jax.Array) -> NamedSharding:
        field, own = path[0].name, list(names)
        if field == "planes":
            own.insert(-2, ())
        pairs = zip(x.shape, [*own, *[()] * x.ndim], strict=False)
        own = [n if size % _count(sharding, n) == 0 else () for size, n in pairs]
        if field == "codes" and not own[-1]:  # Rows may divide where a row's bytes do not.
            wider = own[-2] + names[-1]
            own[-2] = own[-2] if x.shape[-2] % _count(sharding, wider) else wider
        return _with(sharding, own)

    return jax.tree.map_with_path(one, prepared)


def original_sharding(layout: Layout, codes: NamedSharding) -> NamedSharding:
    """The inverse of `stored_shardings`."""
    names: list[MeshAxes] = [()] * len(layout.shape)
    for axes, own in zip(_originals(layout), _names(codes, len(layout.axes)), strict=True):
        for name in own:
            for a in axes:
                if layout.shape[a] % _count(codes, (*names[a], name)) == 0:
                    names[a] += (name,)
                    break
    return _with(codes, names)


def arranged(x: jax.Array, layout: Layout, sharding: NamedSharding | None) -> jax.Array:
    """`layout.arrange(x)`, resharded so that each device holds whole rows to round by itself."""
    x = layout.arrange(x)
    if sharding is None:
        return x
    *lead, k = _stored_names(layout, sharding)
    if not k:
        return x
    mesh = sharding.mesh.abstract_mesh
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))
    spec = _with(sharding, [*lead[:-1], lead[-1] + k, ()]).spec
    return lax.with_sharding_constraint(x, NamedSharding(auto, spec))


def computed(fn: Callable[..., Any], shardings: PyTree, *args: PyTree) -> PyTree:
    """`fn(*args)`, with results in `shardings`. The compiler shards the intermediate values."""
    mesh = jax.tree.leaves(shardings)[0].mesh

    def over(axes: MeshAxes) -> PyTree:
        def kept(s: NamedSharding) -> NamedSharding:
            names = [tuple(n for n in own if n in axes) for own in _names(s, len(s.spec))]
            return NamedSharding(mesh.abstract_mesh, _with(s, names).spec)

        return jax.tree.map(kept, shardings)

    if mesh.explicit_axes:
        fn = jax.sharding.auto_axes(
            fn, axes=mesh.explicit_axes, out_sharding=over(mesh.explicit_axes)
        )
    result = fn(*args)
    if not mesh.auto_axes or mesh.explicit_axes:
        return result
    return lax.with_sharding_constraint(result, shardings)


def prepared_like(
    prepare: Callable[..., Any], sharding: NamedSharding | None, x: jax.Array, *rest: PyTree
) -> Any:
    """`prepare(x, sharding, *rest)`, a `Prepared`, sharded as `x` is. Call it under jit."""
    if sharding is None:
        return prepare(x, None, *rest)
    bare = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (x, rest))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        shapes = jax.eval_shape(lambda x, rest: prepare(x, None, *rest), *bare)
    wanted = stored_shardings(shapes, sharding)
    return computed(lambda x, rest: prepare(x, sharding, *rest), wanted, x, rest)

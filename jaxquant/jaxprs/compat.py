"""Everything that depends on JAX's version or on the inner shape of its jaxprs."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, Protocol, TypeVar

import jax
from jax import ad_checkpoint, api_util
from jax.extend import core, linear_util, source_info_util
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, mlir, partial_eval
from jax.tree_util import KeyPath

T = TypeVar("T")


class Atom(Protocol):
    """An operand or a result of an equation. A literal operand has a `val` too."""

    aval: jax.core.ShapedArray


class Equation(Protocol):
    """One step of a jaxpr, as far as this package reads it."""

    primitive: core.Primitive
    params: dict[str, Any]
    invars: list[Atom]
    outvars: list[Atom]
    source_info: source_info_util.SourceInfo
    effects: frozenset[Hashable]
    ctx: Any
    replace: Callable[..., "Equation"]


Apply = Callable[[Equation, list[T]], Sequence[T]]

# From jax 0.11 a Jaxpr holds its own constants, and ClosedJaxpr is a deprecated alias.
_ONE_JAXPR_CLASS = hasattr(core.Jaxpr, "consts")
_CLOSED: Any = core.Jaxpr if _ONE_JAXPR_CLASS else vars(core)["ClosedJaxpr"]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr, with the values of its leading inputs."""

    jaxpr: Any
    consts: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if getattr(self.jaxpr, "is_high", False):
            object.__setattr__(self, "jaxpr", _with_classic_calls(self.jaxpr))

    @classmethod
    def of(cls, param: Any) -> "Program":
        """Wraps a jaxpr-valued parameter of an equation, open or closed."""
        return cls(param.jaxpr, param.consts) if isinstance(param, _CLOSED) else cls(param)

    @property
    def binders(self) -> list[Any]:
        return [*self.jaxpr.constvars, *self.jaxpr.invars]

    @property
    def in_avals(self) -> list[Any]:
        return [var.aval for var in self.binders[len(self.consts) :]]

    def __call__(self, *args: Any) -> list[Any]:
        values = [*self.consts, *args]
        n = len(self.jaxpr.constvars)
        return jax.core.eval_jaxpr(self.jaxpr, values[:n], *values[n:])

    def propagate(
        self, inputs: Sequence[T], apply: Apply[T], constant: Callable[[Any, Atom], T]
    ) -> Callable[[Atom], T]:
        """Runs a forward dataflow pass. Returns a function from each atom to its fact.

        `apply` maps an equation's operand facts to its results'. `constant` gives a constant's.
        """
        closure = map(constant, self.consts, self.binders)
        known = dict(zip(self.binders, [*closure, *inputs], strict=True))

        def read(atom: Atom) -> T:
            return constant(atom.val, atom) if isinstance(atom, core.Literal) else known[atom]

        for eqn in self.jaxpr.eqns:
            known.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
        return read

    def evaluate(self, args: Sequence[T], apply: Apply[T], wrap: Callable[[Any], T]) -> list[T]:
        """Runs the program, calling `apply` under each equation's name scopes and source line."""

        def in_place(eqn: Equation, operands: list[T]) -> Sequence[T]:
            stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
            where = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
            with where, eqn.ctx.manager:
                return apply(eqn, operands)

        return list(map(self.propagate(args, in_place, lambda x, _: wrap(x)), self.jaxpr.outvars))

    def as_param(self, like: Any) -> Any:
        """The program as an equation's parameter: a closed jaxpr if `like` is one, else open."""
        if isinstance(like, _CLOSED):
            return _CLOSED(self.jaxpr, list(self.consts))
        if self.consts:
            raise NotImplementedError(
                "A replaced contraction needs constants inside a call that cannot hold them on "
                f"jax {jax.__version__}. Upgrade jax, or keep that site native."
            )
        return self.jaxpr


def stage(fn: Callable[..., Sequence[Any]], avals: Sequence[Any], like: Program) -> Program:
    """Traces a flat function. What it closes over, tracers too, becomes the constants."""
    wrapped = linear_util.wrap_init(fn, debug_info=like.jaxpr.debug_info.with_unknown_names())
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return Program(jaxpr, consts)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if isinstance(x, core.Var)]


def live(eqns: Sequence[Equation], outputs: Iterable[Any]) -> list[Equation]:
    """Dead-code elimination: the equations that have effects or that `outputs` depend on."""
    needed, kept = set(variables(outputs)), []
    for eqn in reversed(eqns):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def excerpt(eqns: Sequence[Any], outputs: Sequence[Any], like: Any) -> Any:
    """A jaxpr of some equations of the jaxpr `like`. Their free variables become its inputs."""
    made = {x for eqn in eqns for x in eqn.outvars}
    read = variables([*(x for eqn in eqns for x in eqn.invars), *outputs])
    inputs = [x for x in dict.fromkeys(read) if x not in made]
    return core.Jaxpr([], inputs, outputs, eqns, debug_info=like.debug_info.with_unknown_names())


def of_some(fn: Callable[..., T], args: Sequence[Any]) -> Callable[[dict[int, Any]], T]:
    """`fn(*args)` as a function of a dict, which overrides some arguments by position."""
    return lambda some: fn(*(some.get(i, x) for i, x in enumerate(args)))


def name_after(
    flat: Any, fn: Callable[..., Any], positional: int, paths: Sequence[KeyPath]
) -> None:
    """Makes JAX's errors about `flat` show the names of `fn` and of its arguments.

    `flat` is about to be traced on the arrays at `paths` within `fn`'s (args, kwargs), of which
    `positional` are positional.
    """
    keywords = {argument.key: 0 for kind, argument, *_ in paths if kind.idx}
    info = api_util.debug_info("jit", fn, (0,) * positional, keywords)
    given = info.arg_names or [f"args[{i}]" for i in range(positional)]
    names = tuple(
        (argument.key if kind.idx else given[argument.idx]) + jax.tree_util.keystr(tuple(within))
        for kind, argument, *within in paths
    )
    flat.__fun_debug_info__ = info._replace(arg_names=names)


def is_alive(tracer: jax.core.Tracer) -> bool:
    """Whether the transformation that made a tracer is still running."""
    # jax 0.10 marks no trace as ended, but `grad` drops the equations that made its tangents.
    tangent: Any = getattr(tracer, "tangent", None)
    made = jax.__version_info__ < (0, 11) and getattr(tangent, "parent", None) is not None
    dropped = made and not tangent._trace.frame.tracing_eqns
    return bool(tracer._trace.is_valid()) and not dropped


def is_jaxpr(value: object) -> bool:
    return isinstance(value, (core.Jaxpr, _CLOSED))


def programs_in(eqn: Equation) -> Iterator[Program]:
    """The jaxprs among an equation's parameters."""
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield Program.of(item)


def bind(eqn: Equation, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies an equation's primitive, with some parameters changed."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(result) if eqn.primitive.multiple_results else [result]


def scopes_of(eqn: Equation) -> tuple[str, ...]:
    """An equation's name scopes, without the transforms (jvp, vmap) mixed in with them."""
    stack = eqn.source_info.name_stack.stack
    return tuple(entry.name for entry in stack if type(entry).__name__ == "Scope")


@functools.cache
def _blank_jit() -> dict[str, Any]:
    """The parameters of a jit equation of one operand, with no options."""
    return jax.make_jaxpr(jax.jit(lambda x: -x))(0).eqns[0].params


def is_plain_jit(eqn: Equation) -> bool:
    """Whether a jit equation asks for no sharding or layout."""
    names = ("in_shardings", "out_shardings", "in_layouts", "out_layouts")
    return all(x is _blank_jit()[name][0] for name in names for x in eqn.params[name])


_ACTIVATIONS = ("jax/_src/nn/functions.py", "jax/_src/lax/other.py", "jax/_src/ops/special.py")


def is_activation(eqn: Equation) -> bool:
    """Whether `eqn` is a `custom_jvp` like `jax.nn.relu`, whose derivative holds no product."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    source = Program.of(eqn.params["call_jaxpr"]).jaxpr.debug_info.func_filename
    return any(map(PurePath(source or "").match, _ACTIVATIONS))


def with_leading_operands(eqn: Equation, count: int) -> dict[str, Any]:
    """The parameters of a jit or a remat that change when `count` operands are put first."""
    names = ("in_shardings", "in_layouts", "donated_invars", "prevent_cse")
    blank = _blank_jit() | {"prevent_cse": (False,)}
    per_operand = (name for name in names if isinstance(eqn.params.get(name), tuple | list))
    return {name: tuple(blank[name]) * count + tuple(eqn.params[name]) for name in per_operand}


def shard_map_like(eqn: Equation, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    """`fn`, mapped over the same devices as the `shard_map` equation."""
    p = eqn.params
    options = {"mesh": p["mesh"], "axis_names": p["newly_manual_axes"], "check_vma": p["check_vma"]}
    return jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, **options)


def rewrapped(old: Any, fn: Callable[..., Any]) -> Any:
    """`fn`, as a `WrappedFun` if the rule `old` that it replaces is one."""
    if isinstance(old, linear_util.WrappedFun):
        return linear_util.wrap_init(fn, debug_info=old.debug_info)
    return fn


def unwrapped(rule: Any) -> Callable[..., Any]:
    return rule.call_wrapped if isinstance(rule, linear_util.WrappedFun) else rule


def with_zero_cotangents(result: Any, avals: Sequence[jax.core.ShapedArray]) -> Any:
    """Appends zero cotangents of types `avals` to the result of a custom_vjp's backward rule."""
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in avals]
    # From jax 0.12 it is a pair of the cotangents and some logs.
    if isinstance(result, tuple) and result and isinstance(result[0], list | tuple):
        return [*result[0], *zeros], *result[1:]
    return [*result, *zeros]


_classic_jaxprs = weakref.WeakKeyDictionary[core.Jaxpr, core.Jaxpr | None]()


def _with_classic_calls(jaxpr: Any) -> core.Jaxpr:
    """`jaxpr`, with JAX's new ("hijax") remat and custom calls turned into the classic ones.

    Under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`, those calls hide their bodies in
    Python objects, as `lax.custom_root` does from jax 0.11. Every `Program` passes through here,
    so nothing else needs rules for them.
    """
    if jaxpr not in _classic_jaxprs:
        eqns = [_classic_twin(eqn) or eqn for eqn in jaxpr.eqns]
        changed = any(new is not old for new, old in zip(eqns, jaxpr.eqns, strict=True))
        _classic_jaxprs[jaxpr] = jaxpr.replace(eqns=eqns) if changed else None
    return _classic_jaxprs[jaxpr] or jaxpr


def _classic_twin(eqn: Equation) -> Any:
    prim: Any = eqn.params.get("_prim")
    kind = type(prim).__name__

    def body(*args: jax.Array) -> list[jax.Array]:
        return eqn.primitive.to_lojax(*args, **eqn.params)

    def call(*args: jax.Array) -> list[jax.Array]:
        """Binds `eqn`. Differentiate only perturbed operands: it may refuse other tangents."""
        return bind(eqn, args)

    def is_zero(x: Any) -> bool:
        return isinstance(x, jax.custom_derivatives.SymbolicZero)

    def jvp(primals: Any, tangents: Any) -> Any:
        along = {i: t for i, t in enumerate(tangents) if not is_zero(t)}
        return jax.jvp(of_some(call, primals), [{i: primals[i] for i in along}], [along])

    def forward(*args: Any) -> Any:
        fn = of_some(call, [x.value for x in args])
        return jax.vjp(fn, {i: x.value for i, x in enumerate(args) if x.perturbed})

    def backward(pull: Callable[..., Any], cotangents: Any) -> Any:
        dense = [ad.zeros_like_aval(x.aval) if is_zero(x) else x for x in cotangents]
        return tuple(map(pull(dense)[0].get, range(len(eqn.invars))))

    twin: Any
    if kind == "RematTraced":
        options = {"policy": prim.policy, "prevent_cse": prim.prevent_cse}
        twin = jax.checkpoint(lambda *args: Program.of(prim.jaxpr)(*args), **options)
    elif kind == "CheckpointName":
        twin = lambda x: [ad_checkpoint.checkpoint_name(x, prim.name)]  # noqa: E731
    elif kind in ("CustomJVPTraced", "CustomRoot"):
        twin = jax.custom_jvp(body)
        twin.defjvp(jvp, symbolic_zeros=True)
    elif kind == "CustomVJPTraced" and not (prim.with_logs or prim.bwd_accums):
        twin = jax.custom_vjp(body)
        twin.defvjp(forward, backward, symbolic_zeros=True)
    elif kind in ("_RootLinearMap", "OptRemat"):  # They have no derivative rule of their own.
        twin = jax.jit(body)
    else:
        return None
    with contextlib.ExitStack() as classic, eqn.ctx.manager:
        for name in ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"):
            if (flag := jax.config._value_holders.get(name)) is not None:
                classic.enter_context(flag(False))  # type: ignore[operator]
        (new,) = jax.make_jaxpr(twin)(*(x.aval for x in eqn.invars)).eqns
    if len(new.invars) != len(eqn.invars) or len(new.outvars) != len(eqn.outvars):
        return None
    return eqn.replace(primitive=new.primitive, params=new.params)


def split_jit(fn: Any) -> tuple[Any, dict[str, Any]] | None:
    """Splits a jitted `fn` into one that can be nested and the outer jit's options, or None."""
    info = getattr(fn, "_jit_info", None) if isinstance(fn, jax.stages.Wrapped) else None
    if info is None or inspect.ismethod(fn):
        return None
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    options = {name: getattr(info, name) for name in names}
    if not info.compiler_options_kvs:
        return fn, options
    nested = jax.jit(
        fn.__wrapped__,
        in_shardings=info.in_shardings_treedef.unflatten(info.in_shardings_leaves),
        out_shardings=info.out_shardings_treedef.unflatten(info.out_shardings_leaves),
        **options,
    )
    return nested, options | {"compiler_options": dict(info.compiler_options_kvs)}


def with_auto_axes(fn: Callable[..., Any], result: jax.NamedSharding) -> Callable[..., Any]:
    """`fn`, with the explicit mesh axes of its `result` sharding made automatic inside it."""
    axes = result.mesh.explicit_axes
    return jax.sharding.auto_axes(fn, axes=axes, out_sharding=result) if axes else fn


def lower_unsharded(fn: Callable[..., Any], ctx: Any, operands: Sequence[ir.Value]) -> Any:
    """Lowers `fn` as a primitive's rule, traced on types that carry no sharding.

    Explicit axes become automatic ones, so that `fn` needs no sharding rules of its own.
    """
    # An exported program passes symbolic sizes, and its platform, to each function in it as
    # integers of the default width, which may be 64 bits in here. So `fn` gets its own.
    wide = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    if jax.config.read("jax_enable_x64") and any(x.type != wide for x in ctx.dim_var_values):
        module = ctx.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
        sizes = [stablehlo.convert(wide, value) for value in ctx.dim_var_values]
        ctx = ctx.replace(dim_var_values=sizes, module_context=module)
    avals = [aval.update(weak_type=False) for aval in ctx.avals_in]
    rule = mlir.lower_fun(with_auto_axes(fn, ctx.avals_out[0].sharding), multiple_results=False)
    return rule(ctx.replace(avals_in=avals), *operands)


def derivatives_being_taken() -> list[str]:
    """The mode, "forward" or "reverse", of each differentiation in progress around this call."""
    modes = {"JVPTrace": "forward", "LinearizeTrace": "reverse"}
    found: list[str] = []
    with core.take_current_trace() as trace:
        while trace is not None:
            found += filter(None, [modes.get(type(trace).__name__)])
            trace = getattr(trace, "parent_trace", None)
    return found


def vary(x: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    """Inside a `shard_map`, types `x` as varying over these axes too."""
    missing = tuple(axes - jax.typeof(x).manual_axis_type.varying)
    return jax.lax.pcast(x, missing, to="varying") if missing else x

"""`Plan`: the rules and options that give each of a function's contractions its precision."""

import dataclasses
import fnmatch
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxquant._util.types import Json
from jaxquant.backends import choices
from jaxquant.formats import Format
from jaxquant.formats.static import Static
from jaxquant.interpreter.roles import Checked, Presumed
from jaxquant.precision import NATIVE, ContractionPrecision, Rescaling
from jaxquant.schemes import family

Spec: TypeAlias = str | Format | ContractionPrecision
Backward: TypeAlias = Spec | Sequence[Spec]
Precision: TypeAlias = "Spec | Mapping[str, Spec] | Plan"
Pair: TypeAlias = tuple[ContractionPrecision, ContractionPrecision]
T = TypeVar("T")

_VERSION = 2
_FIRST = Presumed((0,))
_DEFAULTS = {"backward": (), "weights": (0,), "backend": "auto", "rescaling": None, "min_flops": 0}
_DEFAULTS |= {"keep_quantized": True, "lookups": None}
# Static scales under a name that begins so are those of a `QArray` argument, and not of a site.
CACHE = "cache "


class SiteStatic(NamedTuple):
    """One site's scales. Each array has a leading axis for each scan length in `layers`."""

    static: Static
    layers: tuple[int, ...] = ()


def is_cache(name: str) -> bool:
    return name.startswith(CACHE)


def matches(pattern: str, path: str, name: str) -> bool:
    """Whether a glob matches a site's path, or its name (the path, numbered where it repeats)."""
    return any(pattern == text or fnmatch.fnmatchcase(text, pattern) for text in (path, name))


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Plan:
    """Immutable rules that give each site its precision.

    Args:
        rules: One precision for every site, or a dict from globs on a site's path to
            precisions. The first match wins, and a site that nothing matches stays native.
            Given a `Plan`, the options that are not at their defaults replace its own.
        backward: The precision of the backward products: one for both, a pair (input gradient,
            weight gradient), or a dict from globs to either. "g=FORMAT[,w=FORMAT][,a=FORMAT]" gives
            each operand its own. By default they are native, or Ozaki for an Ozaki site.
        weights: The position or keyword of the argument that holds the weights, or several. None
            if the function closes over them. By default it is the first argument, and a call that
            casts doubt on that raises an error.
        backend: "auto" or "xla"; or "cpu" or "pallas", which raise where no kernel applies.
        rescaling: Overrides the `Rescaling` that the target would choose.
        min_flops: Sites with fewer operations stay native. With "auto", so do those that
            emulation would slow down on the default device.
        keep_quantized: Whether a `QArray` that goes into the function comes out as one, also
            after a part of it is overwritten. If False it comes out as floats.
        lookups: The format that `quantize_weights` gives to tables that are only looked up.

    Attributes:
        statics: Scales given ahead of time, by site name, as `calibrate` makes them.

    Example:
        >>> plan = Plan({"*head*": "native", "*": "int8"}, min_flops=1000)
        >>> str(plan.precision_at("block/mlp:w")), str(plan.precision_at("head:wte"))
        ('int8', 'native')
        >>> plan.replace(min_flops=0, backward="fp8")
        Plan({'*head*': 'native', '*': 'int8'}, backward=('fp8', 'fp8'))
    """

    rules: tuple[tuple[str, ContractionPrecision], ...]
    backward: tuple[tuple[str, Pair], ...]
    weights: tuple[int | str, ...]
    backend: str
    rescaling: Rescaling | None
    min_flops: float | Literal["auto"]
    keep_quantized: bool
    lookups: Format | None
    statics: Mapping[str, SiteStatic]

    def __init__(
        self,
        rules: Precision,
        *,
        backward: Backward | Mapping[str, Backward] | None = None,
        weights: int | str | Sequence[int | str] | None = _FIRST,
        backend: str = "auto",
        rescaling: Rescaling | str | None = None,
        min_flops: float | Literal["auto"] = 0,
        keep_quantized: bool = True,
        lookups: Format | str | None = None,
    ) -> None:
        fields: dict[str, Any] = {
            "backward": () if backward is None else _read_rules(backward, _pair, "backward"),
            "weights": _read_weights(weights),
            "backend": backend,
            "rescaling": _read_rescaling(rescaling),
            "min_flops": min_flops,
            "keep_quantized": keep_quantized,
            "lookups": None if lookups is None else Format.parse(lookups),
        }
        if not isinstance(keep_quantized, bool):
            raise TypeError(f"keep_quantized must be True or False, but got {keep_quantized!r}.")
        if backend not in choices():
            raise ValueError(f"backend must be one of {', '.join(choices())}, but got {backend!r}.")
        count = isinstance(min_flops, (int, float, np.integer)) and min_flops >= 0
        if not (count or (isinstance(min_flops, str) and min_flops == "auto")):
            raise ValueError(
                f"min_flops must be 'auto' or a number, 0 or more, but got {min_flops!r}."
            )
        if isinstance(rules, Plan):
            fields = vars(rules) | {k: v for k, v in fields.items() if not _is_default(k, v)}
        else:
            fields["rules"] = _read_rules(rules, _forward, "rule")
            fields["statics"] = types.MappingProxyType({})
        if isinstance(fields["weights"], Presumed):
            pairs = [pair for _, pair in fields["backward"]]
            precisions = [p for _, p in fields["rules"]] + [p for pair in pairs for p in pair]
            unlike = [p.formats for p in precisions if not p.stored] + pairs
            unlike += [("x", "w") for p in precisions if p.product]
            fields["weights"] = Checked(_FIRST) if any(a != b for a, b in unlike) else _FIRST
        vars(self).update(fields)

    def replace(self, **options: Any) -> "Plan":
        """A copy with other `rules` or options."""
        if unknown := [name for name in options if name not in ("rules", *_DEFAULTS)]:
            raise TypeError(
                f"A plan has no option {unknown[0]!r}. The options are {', '.join(_DEFAULTS)}. "
                "Those of jax.jit go on a jit inside the decorator."
            )
        current = {name: getattr(self, name) for name in _DEFAULTS}
        current |= {"rules": dict(self.rules), "backward": dict(self.backward)}
        return Plan(**current | options).with_statics(self.statics)

    def with_statics(self, statics: Mapping[str, SiteStatic]) -> "Plan":
        """A copy with these scales, by site name, in place of its own."""

        def frozen(x: ArrayLike) -> np.ndarray:
            array = np.array(x)
            array.flags.writeable = False
            return array

        copies = {
            name: SiteStatic(jax.tree.map(frozen, entry.static), tuple(entry.layers))
            for name, entry in statics.items()
        }
        plan = Plan(self)
        vars(plan)["statics"] = types.MappingProxyType(copies)
        return plan

    def precision_at(self, path: str, name: str | None = None) -> ContractionPrecision | None:
        """The precision of the first rule that matches a site, if any does."""
        return _first(self.rules, path, name or path)

    @property
    def stochastic(self) -> bool:
        """Whether any product, forward or backward, needs a random key."""
        backward = (p for _, pair in self.backward for p in pair)
        return any(p.random for p in (*dict(self.rules).values(), *backward))

    def backward_at(self, path: str, name: str, forward: ContractionPrecision) -> Pair:
        """The precisions of a site's input gradient and weight gradient."""
        default = forward if family(forward).emulates else NATIVE
        inputs, weights = _first(self.backward, path, name) or (default, default)
        return _completed(inputs, forward), _completed(weights, forward)

    def to_dict(self) -> tuple[dict[str, Json], dict[str, np.ndarray]]:
        """The plan as a record that JSON can hold, and the arrays of its static scales."""
        sites = []
        arrays: dict[str, np.ndarray] = {}
        for i, (name, entry) in enumerate(sorted(self.statics.items())):
            own = entry.static.to_dict()
            sites.append({"name": name, "layers": list(entry.layers), "arrays": sorted(own)})
            arrays |= {f"{i}/{key}": np.asarray(value) for key, value in own.items()}
        record = {
            "version": _VERSION,
            "rules": [[pattern, *_spell(p)] for pattern, p in self.rules],
            "backward": [[pattern, *map(_spell, pair)] for pattern, pair in self.backward],
            "weights": list(self.weights),
            "presumed": isinstance(self.weights, Presumed),
            "backend": self.backend,
            "rescaling": self.rescaling and self.rescaling.name,
            "min_flops": np.asarray(self.min_flops).item(),
            "keep_quantized": self.keep_quantized,
            "lookups": self.lookups and str(self.lookups),
            "statics": sites,
        }
        return record, arrays

    @classmethod
    def from_dict(cls, record: Mapping[str, Json], arrays: Mapping[str, ArrayLike]) -> "Plan":
        """The inverse of `to_dict`."""
        if record["version"] > _VERSION:
            raise ValueError(
                f"This plan has format version {record['version']}, but this jaxquant reads up to "
                f"{_VERSION}. Upgrade jaxquant."
            )
        presumed = record.get("presumed", record["weights"] == [0])
        plan = cls(
            {pattern: _unspell(spelled) for pattern, *spelled in record["rules"]},
            backward={pattern: list(map(_unspell, pair)) for pattern, *pair in record["backward"]},
            **{name: record[name] for name in ("backend", "rescaling", "min_flops")},
            weights=_FIRST if presumed else record["weights"],
            keep_quantized=record.get("keep_quantized") is not False,
            lookups=record.get("lookups"),
        )
        statics = {}
        for i, site in enumerate(record["statics"]):
            own = {key: arrays[f"{i}/{key}"] for key in site["arrays"]}
            statics[site["name"]] = SiteStatic(Static.from_dict(own), tuple(site["layers"]))
        return plan.with_statics(statics)

    def __reduce__(self) -> tuple[object, ...]:
        return Plan.from_dict, self.to_dict()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented

        def parts(plan: Plan) -> tuple[object, list[np.ndarray]]:
            arrays, tree = jax.tree.flatten(dict(plan.statics))
            return (vars(plan) | {"statics": tree}, isinstance(plan.weights, Presumed)), arrays

        (ours, arrays), (theirs, their_arrays) = parts(self), parts(other)
        return ours == theirs and all(map(np.array_equal, arrays, their_arrays))

    def __hash__(self) -> int:
        return hash((self.rules, *(getattr(self, name) for name in _DEFAULTS)))

    def __repr__(self) -> str:
        shown = {
            "backward": _unless_single({g: tuple(map(str, pair)) for g, pair in self.backward}),
            "rescaling": self.rescaling and self.rescaling.name,
            "lookups": str(self.lookups),
        }
        parts = [repr(_unless_single({pattern: str(p) for pattern, p in self.rules}))]
        for name in _DEFAULTS:
            if not _is_default(name, getattr(self, name)):
                parts.append(f"{name}={shown.get(name, getattr(self, name))!r}")
        count = len(self.statics)
        scales = f" with static scales for {count} site{'s' * (count > 1)}" if count else ""
        return f"Plan({', '.join(parts)}){scales}"


def _is_default(name: str, value: object) -> bool:
    return isinstance(value, Presumed) if name == "weights" else value == _DEFAULTS[name]


def _first(rules: Sequence[tuple[str, T]], path: str, name: str) -> T | None:
    return next((value for pattern, value in rules if matches(pattern, path, name)), None)


def _unless_single(rules: dict[str, T]) -> T | dict[str, T]:
    return rules["*"] if rules.keys() == {"*"} else rules


def _spell(precision: ContractionPrecision) -> list[str]:
    if precision.product:
        raise TypeError(
            f"{precision} holds a function, which cannot be saved. Build the plan again in code."
        )
    return [str(precision), precision.rescaling.name]


def _unspell(spelled: Sequence[str]) -> ContractionPrecision:
    precision = ContractionPrecision.parse(spelled[0])
    return dataclasses.replace(precision, rescaling=Rescaling[spelled[1]])


def _read_rules(rules: object, read: Callable[[Any], T], what: str) -> tuple[tuple[str, T], ...]:
    if not isinstance(rules, Mapping):
        try:
            return (("*", read(rules)),)
        except TypeError as error:
            raise TypeError(f"{error} Several go in a dict, by globs on paths.") from None
    result = []
    for pattern, value in rules.items():
        if not isinstance(pattern, str):
            raise TypeError(f"A {what} pattern is a glob such as '*mlp*', but got {pattern!r}.")
        try:
            result.append((pattern, read(value)))
        except (TypeError, ValueError) as error:
            raise type(error)(f"In the {what} for {pattern!r}: {error}") from None
    return tuple(result)


def _forward(spec: Spec) -> ContractionPrecision:
    precision = ContractionPrecision.parse(spec)
    if precision.gradients:
        raise ValueError(f"{precision} names a gradient's format. Pass it as backward=.")
    return precision


def _completed(p: ContractionPrecision, forward: ContractionPrecision) -> ContractionPrecision:
    """A backward precision that names the gradient's format, with the others from `forward`."""
    if not p.gradients:
        return p
    w, a = (format or Format.parse("f32") for format in forward.formats)
    return dataclasses.replace(p, weights=p.weights or w, activations=p.activations or a)


def _pair(backward: Any) -> Pair:
    both = backward if isinstance(backward, (tuple, list)) else (backward, backward)
    if len(both) != 2:
        raise ValueError(
            f"backward takes one precision, or two (input gradient, weight gradient), but got "
            f"{len(both)}: {backward!r}."
        )
    return ContractionPrecision.parse(both[0]), ContractionPrecision.parse(both[1])


def _read_weights(weights: Any) -> tuple[int | str, ...]:
    if isinstance(weights, Presumed):
        return weights
    if weights is None:
        return ()
    named = tuple(weights) if isinstance(weights, (tuple, list)) else (weights,)
    if not all(isinstance(w, (int, str)) and not isinstance(w, bool) for w in named):
        raise TypeError(
            f"weights names arguments by position or keyword, as in 0, (0, 1) or 'params', but "
            f"got {type(weights).__name__}. Pass the weights themselves to the function."
        )
    return named


def _read_rescaling(rescaling: object) -> Rescaling | None:
    if rescaling is None or isinstance(rescaling, Rescaling):
        return rescaling
    if isinstance(rescaling, str) and rescaling.upper() in Rescaling.__members__:
        return Rescaling[rescaling.upper()]
    raise ValueError(
        f"rescaling must be Rescaling.EXPONENTS, Rescaling.DIRECT or None, but got {rescaling!r}."
    )

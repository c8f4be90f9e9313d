"""Writes AIMET's encodings, which QAIRT takes as `--quantization_overrides`."""

import copy
import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._util.files import replacing
from jaxquant._util.types import Json, PyTree
from jaxquant._util.warnings import explained, some, warn
from jaxquant.formats import Format, Grid, Integer, Mapping, QArray, Vectors
from jaxquant.formats.static import Static
from jaxquant.interchange.affine import onnx_sharing
from jaxquant.interchange.qnn import legacy, modern
from jaxquant.interchange.qnn.matching import SIDES, Names, indexed, listed, renamed
from jaxquant.interchange.qnn.params import QuantizeParams, params_of
from jaxquant.interchange.qnn.reading import NOTE, NOTE_VERSION, SECTIONS, Encodings
from jaxquant.interchange.tensors import Blocked, Tensor, common_block
from jaxquant.plan import Plan, SiteStatic
from jaxquant.tracking.leaves import is_prepared, key_path

_WRITERS = {"0.6.1": legacy.to_items, "1.0.0": legacy.to_entry, "2.0.0": modern.to_entry}
# Our name for a tensor, its section, and its parameters, which are worked out only if wanted.
_Candidate = tuple[str, str, Callable[[], QuantizeParams]]


class _Written(NamedTuple):
    ours: str
    role: str
    params: QuantizeParams
    entry: Json


def _path(site: str) -> str:
    return re.sub(r"#[0-9]+$", "", site)


def _as_onnx(t: Tensor) -> Tensor:
    """Reblocks `t` for version 2.0.0: blocks on one axis, and a scale per entry of the others."""
    block, attributes = onnx_sharing(t)
    if "block_size" not in attributes or (t.outer and len(block) == 2 and t.scale.block == block):
        return t
    t = t.flattened()
    return dataclasses.replace(t, scale=Blocked.of(t.scale.refined(block, t.shape), block, t.shape))


def _by_channel(t: Tensor) -> Tensor:
    """Adapts `t` to versions before 2.0.0: scales by output channel, blocks along the input."""
    if isinstance(t.element, Vectors):
        return t
    block = common_block(t.scale, t.offset)
    varying = [a for a, size in enumerate(block) if size]
    if any((block[a] == 1) == (a in t.contracted) for a in varying):
        raise ValueError(
            "its scales are not one set for each output channel, which is all that this version "
            "has. Write version 2.0.0."
        )
    if len(varying) < 2 or any(block[a] != 1 for a in varying) or t.outer:
        return t
    if any(t.shape[a] > 1 for a in range(varying[0], varying[-1]) if a not in varying):
        raise ValueError(
            "its output channels lie on axes that are apart. If it is a stack of layers, list "
            "them in names=, as 'NAME[0]' and so on. Else write version 2.0.0."
        )

    # Neighbouring axes of output channels, such as heads and their features, are one axis.
    def merged(part: Blocked) -> Blocked:
        return Blocked(part.refined(block, t.shape).ravel(), (1,))

    scale, offset = merged(t.scale), t.offset and merged(t.offset)
    return Tensor(scale.values.shape, t.element, scale, offset, scale_type=t.scale_type)


def _stack_depth(key: str, q: QArray, plan: Plan | None, names: Names) -> int:
    """How many leading axes of a weight count layers, each of which is a tensor of the file."""
    for depth in range(q.ndim - 1):
        if indexed(key, (0,) * depth) in listed(names):
            return depth
    for site, (_, layers) in plan.statics.items() if plan else ():
        stacked = q.shape[: len(layers)] == layers and q.ndim > len(layers) + 1
        if stacked and _path(site).endswith(f":{key}"):
            return len(layers)
    return 0


def _layers(key: str, q: QArray, depth: int, version: str) -> Iterator[_Candidate]:
    whole = functools.cache(lambda: Tensor.of(q))

    def describe(index: tuple[int, ...]) -> QuantizeParams:
        part = functools.reduce(Tensor.take, index, whole())
        return params_of(_as_onnx(part) if version == "2.0.0" else _by_channel(part))

    for index in np.ndindex(q.shape[:depth]):
        yield indexed(key, index), "parameter", functools.partial(describe, index)


def _weights(tree: PyTree, plan: Plan | None, names: Names, version: str) -> Iterator[_Candidate]:
    roles, tree = (tree.roles, dict(tree)) if isinstance(tree, Encodings) else ({}, tree)
    for path, leaf in jax.tree.flatten_with_path(tree, is_prepared)[0]:
        key = key_path(path)
        if isinstance(leaf, QuantizeParams):
            yield key, roles.get(key, "parameter"), functools.partial(copy.copy, leaf)
        elif isinstance(leaf, QArray):
            yield from _layers(key, leaf, _stack_depth(key, leaf, plan, names), version)
        elif is_prepared(leaf):
            raise ValueError(f"Cannot write {key!r}: it is prepared for Ozaki, and not quantized.")


def _static(format: Format, static: Static, side: int, transformed: bool) -> QuantizeParams:
    grid, element = static.grid(side) or Grid(), format.element
    if transformed:
        raise ValueError("its scale is for smoothed or rotated values. Drop +smooth and +rotate.")
    if grid.scale is None or any(np.size(x) != 1 for x in grid.arrays().values()):
        raise ValueError(f"an activation takes one static scale, but this {format} has several.")
    parts: dict[str, Any] = {
        name: Blocked(np.reshape(x, ()), ()) for name, x in grid.arrays().items()
    }
    if format.offset and "offset" in parts:
        values = parts["offset"].values
        parts["offset"] = Blocked(values.astype(int if format.offset.is_zero_point else float), ())
    if static.ceilings is not None and np.isfinite(ceiling := float(static.ceilings[side])):
        levels = ceiling / parts["scale"].values.item() + parts["offset"].values.item() + 1
        element = Integer(round(math.log2(levels)), signed=False)
    return params_of(Tensor((), element, **parts))


def _activation_sides(site: str, entry: SiteStatic) -> dict[int, str]:
    """Our name for each side of a site that holds an activation's grid."""
    # The plan of a file also holds the grids of weights, which are (batch, rows, blocks).
    sides = [
        side
        for side in (0, 1)
        if (grid := entry.static.grid(side)) and np.ndim(grid.scale) < len(entry.layers) + 3
    ]
    beside_weight = ":" in site and len(sides) == 1
    return {side: site if beside_weight else site + SIDES[side] for side in sides}


def _activations(plan: Plan) -> Iterator[_Candidate]:
    rounded = [p.formats[1] for _, p in plan.rules if p.formats[1] and p.formats[1].scale]
    if rounded and not plan.statics:
        raise ValueError(
            "This plan fits the scales of activations on each call, and a file holds only static "
            "ones. Pass the plan that jq.calibrate returns, or no plan to write weights alone."
        )
    for site, entry in plan.statics.items():
        precision = plan.precision_at(_path(site), site)
        format = precision and precision.formats[1]
        if not (precision and format and format.scale):
            continue
        transformed = precision.smooth or bool(precision.rotate)
        for side, name in _activation_sides(site, entry).items():
            for index in np.ndindex(entry.layers):
                static = jax.tree.map(lambda x, i=index: x[i], entry.static)
                describe = functools.partial(_static, format, static, side, transformed)
                yield indexed(name, index), "activation", describe


def _document(version: str, tensors: dict[str, _Written]) -> dict[str, Json]:
    document: dict[str, Json] = {"version": version}
    for key, role in ({"encodings": None} if version == "2.0.0" else SECTIONS).items():
        section = {name: x.entry for name, x in tensors.items() if role in (None, x.role)}
        named = ({"name": name, **entry} for name, entry in section.items())
        document[key] = section if version == "0.6.1" else list(named)
    labels = {
        name: {
            "encoding": p.encoding.name,
            "mapping": Mapping(p.mapping).name,
            "data_type": p.data_type.name,
            "narrow": p.narrow,
        }
        for name, (_, _, p, _) in tensors.items()
        if p.encoding is not None and p.mapping is not None
    }
    return document | ({NOTE: {"version": NOTE_VERSION, "mapped": labels}} if labels else {})


def write(
    path: str | os.PathLike[str],
    weights: PyTree,
    plan: Plan | None = None,
    *,
    names: Names = None,
    version: str = "1.0.0",
) -> None:
    """Writes the parameters of prepared weights, and the static scales of a calibrated plan.

    Args:
        path: The file. It is replaced at once when all is written, and otherwise not touched.
        weights: A pytree with `QArray` leaves, as `quantize_weights` returns, or with
            `QuantizeParams`, as `read` does. Other leaves are passed over.
        plan: What `calibrate` returned, for the activations.
        names: A dict or a function from our names to the file's, or to None to leave a tensor out.
            A weight's name is its key path, and an activation's is that of its site. Names that
            a dict lacks are written as they are, with a warning.
        version: "0.6.1", "1.0.0" or "2.0.0".

    Raises:
        ValueError: Naming the tensor that the version cannot express, or a key of `names` that
            matches no tensor.

    Example:
        >>> import pathlib, tempfile, jaxquant as jq
        >>> weights = {"w": jq.quantize(np.float32([63.5, -1]), "int8/tensor")}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.encodings")
        ...     write(path, weights, names={"w": "fc.weight"}, version="2.0.0")
        ...     json.loads(path.read_text())["encodings"]
        [{'name': 'fc.weight', 'output_dtype': 'int8', 'y_scale': 0.5}]
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"write takes the path first, then the weights, not {type(path).__name__}.")
    if isinstance(weights, Plan):
        raise TypeError("write takes the weights before the plan. For a plan alone, pass {} first.")
    if version not in _WRITERS:
        raise ValueError(f"version must be one of {', '.join(_WRITERS)}, but got {version!r}.")
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"plan must be what jq.calibrate returns, but got {type(plan).__name__}.")
    keys, tensors = listed(names), dict[str, _Written]()
    sources = [*_weights(weights, plan, names, version), *(_activations(plan) if plan else ())]
    for ours, role, describe in sources:
        if (theirs := renamed(names, ours)) is None:
            continue
        with explained(f"Version {version} cannot express {ours!r}: "):
            if not theirs:
                raise ValueError("it has no name. Put it in a dict, or pass names=.")
            entry = _WRITERS[version](p := describe())
        earlier = tensors.setdefault(theirs, _Written(ours, role, p, entry))
        if earlier.entry != entry:
            raise ValueError(
                f"{earlier.ours!r} and {ours!r} are both named {theirs!r}, but their parameters "
                "differ. Pair one with another name, or with None, in names=."
            )
    if not tensors:
        raise ValueError("There is nothing to write. Pass what jq.quantize_weights returns.")
    known = dict.fromkeys(ours for ours, _, _ in sources)
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(
            f"These keys of names= match no tensor: {some(unknown)}. Correct or drop them. The "
            f"tensors are {some(list(known))}."
        )
    text = json.dumps(_document(version, tensors), indent=1, allow_nan=False)
    with replacing(os.fsdecode(path)) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
    if keys and (kept := [ours for ours in known if ours not in keys]):
        warn(f"These tensors are not in names=, and keep our names: {some(kept)}.")

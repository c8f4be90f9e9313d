"""Prints a table of the quantized tensors in a file.

It opens GGUF files, Hugging Face folders, AIMET's and QAIRT's encodings, QNN's *_net.json and dumps
of context binaries, ONNX models, and what jq.save writes. The kind of file is told by its content.
"""

import argparse
import math
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from jaxquant._util import tables
from jaxquant._util.types import PyTree
from jaxquant.api import storage
from jaxquant.formats import Grid, QArray, tensorfile
from jaxquant.formats.prepared import Prepared
from jaxquant.interchange import gguf, hf, onnx, qnn
from jaxquant.interchange.checkpoint import Checkpoint, Entry
from jaxquant.interchange.hf.weights import PART, SINGLE
from jaxquant.interchange.qnn.reading import CHOICES, span
from jaxquant.plan import Plan
from jaxquant.tracking.leaves import is_prepared, key_path

_HEADER = ("name", "shape", "dtype", "format", "bytes", "scales", "scale", "offset")
# White space and byte-order marks, in any Unicode encoding.
_BEFORE_JSON = b"\0 \t\r\n\xef\xbb\xbf\xfe\xff"
_READINGS = {
    "symmetric_zero": "the codes of a symmetric entry with offset 0",
    "positive_offset": "what a positive offset is, in an entry with no min",
    "duplicates": "which entry of a repeated name to keep",
    "graph": "the one graph of a context binary to read",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a checkpoint, encodings, an ONNX model or a saved tree")
    parser.add_argument("--html", action="store_true", help="print the table as HTML")
    parser.add_argument(
        "--skip", nargs="+", default=(), metavar="NAME", help="ONNX tensors to leave out"
    )
    group = parser.add_argument_group("for ambiguous encodings")
    for name, text in _READINGS.items():
        group.add_argument("--" + name.replace("_", "-"), choices=CHOICES.get(name), help=text)


def _grid_cells(grid: Grid) -> list[str]:
    scale, offset = (() if x is None else np.asarray(x, float) for x in (grid.scale, grid.offset))
    return [str(np.size(scale) or ""), span(scale), span(offset)]


def _plan_rows(prefix: str, plan: Plan) -> Iterator[list[object]]:
    for pattern, precision in plan.rules:
        yield [f"{prefix}rule {pattern}", "", "", precision, *[""] * 4]
    for site, entry in plan.statics.items():
        layers = "x".join(map(str, entry.layers))
        for side, grid in (("lhs", entry.static.lhs), ("rhs", entry.static.rhs)):
            if grid is not None:
                yield [f"{prefix}{site} {side}", layers, "", "static", "", *_grid_cells(grid)]
        if entry.static.balance is not None:
            yield [f"{prefix}{site} balance", layers, "", "static", *[""] * 4]


def _rows(tree: PyTree) -> Iterator[list[object]]:
    for path, leaf in jax.tree.flatten_with_path(tree, is_prepared)[0]:
        name = key_path(path)
        if isinstance(leaf, Plan):
            yield from _plan_rows(f"{name}: " if name else "", leaf)
        elif hasattr(leaf, "shape"):
            format, cells = type(leaf).__name__ if isinstance(leaf, Prepared) else "", [""] * 3
            if isinstance(leaf, QArray):
                format, cells = leaf.spec, _grid_cells(leaf.grid)
            shape = "x".join(map(str, leaf.shape)) or "scalar"
            yield [name, shape, leaf.dtype, format, leaf.nbytes, *cells]
        else:
            yield [name, "", type(leaf).__name__, leaf, *[""] * 4]


def _checkpoint_table(checkpoint: Checkpoint, html: bool) -> str:
    """A checkpoint's tensors, from its headers alone, and so with no columns for scales."""

    def bits(entries: list[Entry]) -> str:
        count = sum(math.prod(entry.shape) for entry in entries)
        return f"{8 * sum(entry.nbytes for entry in entries) / max(count, 1):.2f}"

    rows, entries = [], list(checkpoint.entries.values())
    for name, x in checkpoint.entries.items():
        shape = "x".join(map(str, x.shape)) or "scalar"
        rows.append([name, shape, x.dtype, x.format or "", x.nbytes, bits([x])])
    summary = f"quantized tensors: {sum(x.format is not None for x in entries)}; "
    summary += f"{sum(x.nbytes for x in entries)} bytes, {bits(entries)} bits a weight"
    plan = getattr(checkpoint, "partial_plan", None)
    if plan and any(p.activations for _, p in plan.rules):
        specs = ", ".join(dict.fromkeys(str(precision) for _, precision in plan.rules))
        summary += f"; plan: {specs}, with {len(plan.statics)} static scales"
    return (tables.as_html if html else tables.as_text)((*_HEADER[:5], "bits"), rows, summary)


def _is_hugging_face(path: Path) -> bool:
    """Whether a safetensors file is named like Hugging Face weights, and is not from `jq.save`."""
    try:
        ours = any(key.startswith("jaxquant.") for key in tensorfile.Reader(path).metadata)
    except ValueError:
        return False
    return not ours and (path.name == SINGLE or bool(PART.fullmatch(path.name)))


def _table(args: argparse.Namespace) -> str:
    path = Path(args.file)
    if path.is_dir():
        return _checkpoint_table(hf.read(path), args.html)
    with open(args.file, "rb") as file:
        head = file.read(4096)
    if head.startswith(b"GGUF"):
        return _checkpoint_table(gguf.read(path), args.html)
    # Safetensors start with the length of a JSON header, and ONNX models with their IR version.
    if head[5:9] == b"\0\0\0{" and head[3:5] == b"\0\0":
        if _is_hugging_face(path):
            return _checkpoint_table(hf.read(path.parent), args.html)
        tree = storage.load(args.file)
    elif head.lstrip(_BEFORE_JSON)[:1] in (b"{", b""):
        try:
            found = qnn.read(args.file, **{name: getattr(args, name) for name in _READINGS})
        except ValueError as error:
            keyword = re.compile(rf"\b({'|'.join(_READINGS)})=('[^']*')")
            message = keyword.sub(lambda m: f"--{m[1].replace('_', '-')} {m[2]}", str(error))
            raise ValueError(message) from None
        return found._repr_html_() if args.html else repr(found)
    elif head[:1] in (b"\x08", b"\x12", b"\x3a"):
        tree = onnx.read(args.file, skip=args.skip)
    else:
        raise ValueError(
            f"Cannot read {args.file}: it is not a JSON object, a GGUF file, an ONNX model or a "
            "file of jq.save."
        )
    count = sum(isinstance(x, QArray) for x in jax.tree.leaves(tree, is_prepared))
    show = tables.as_html if args.html else tables.as_text
    return show(_HEADER, _rows(tree), f"quantized tensors: {count}")


def run(args: argparse.Namespace) -> int:
    """Prints the table. Raises `ValueError` or `OSError` for a file that cannot be read."""
    table = _table(args)
    # A fragment of HTML names no encoding, so it must be ASCII.
    print(table.encode("ascii", "xmlcharrefreplace").decode() if args.html else table)
    return 0

"""`dequantize` and `sizes`: a tree of prepared weights as floats, and the bytes that it takes."""

import math
from typing import NamedTuple

import jax

from jaxquant._util import tables
from jaxquant._util.types import PyTree
from jaxquant.formats import QArray
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter.staging.objects import arrays_in
from jaxquant.tracking.leaves import is_array, is_prepared, key_path


def refuse_hidden_arrays(tree: PyTree, task: str, *kinds: type) -> None:
    """Raises `TypeError` if a leaf is a plain object that holds arrays, or those of `kinds`."""
    for leaf in jax.tree.leaves(tree, is_prepared):
        if not is_array(leaf) and (paths := arrays_in(leaf, *kinds)):
            kind = type(leaf).__name__
            raise TypeError(
                f"Cannot {task}: {kind}{paths[0]} is an array inside an object that is not passed "
                "as a pytree, so it cannot be reached. Pass the arrays in a dict or a list, or "
                "register the class with jax.tree_util.register_dataclass. For a Keras model, pass "
                "[v.value for v in model.trainable_variables], and call model.stateless_call."
            )


def dequantize(tree: PyTree) -> PyTree:
    """Returns `tree` with each `QArray` or Ozaki operand as the float array that it stands for.

    One object under two keys gives one array under both.

    Example:
        >>> from jaxquant import quantize
        >>> dequantize({"w": quantize([7.0, 2.4], "int4"), "name": "up"})
        {'name': 'up', 'w': Array([7., 2.], dtype=float32)}
    """
    refuse_hidden_arrays(tree, "dequantize the tree", Prepared)
    distinct = {id(x): x for x in jax.tree.leaves(tree, is_prepared) if is_prepared(x)}
    floats = {key: x.dequantize() for key, x in distinct.items()}
    return jax.tree.map(lambda x: floats.get(id(x), x), tree, is_leaf=is_prepared)


class Size(NamedTuple):
    """One leaf.

    Attributes:
        path: Its key path.
        format: Its format, or the dtype of a plain array.
        shape: That of the array that it stands for.
        nbytes: With scales and codebooks; 0 if it is `tied`.
        bits: The bits that it takes for each weight.
        tied: The path of an earlier leaf that is the same object, else None.
    """

    path: str
    format: str
    shape: tuple[int, ...]
    nbytes: int
    bits: float
    tied: str | None


class Sizes(tables.Table[Size]):
    """The leaves of a tree, in order. Prints as a table, and as HTML in a notebook."""

    _HEADER = ("path", "format", "shape", "bytes", "bits a weight")

    @property
    def nbytes(self) -> int:
        """The bytes of all leaves, with tied ones counted once."""
        return sum(size.nbytes for size in self)

    def _row(self, size: Size) -> list[object]:
        return [
            size.path or "(value)",
            size.format if size.tied is None else f"tied to {size.tied}",
            "×".join(map(str, size.shape)),
            f"{size.nbytes:,}",
            f"{size.bits:.2f}",
        ]

    def _summary(self) -> str:
        count = sum(math.prod(size.shape) for size in self if size.tied is None)
        return f"{self.nbytes:,} bytes, {8 * self.nbytes / max(count, 1):.2f} bits a weight"


def sizes(tree: PyTree) -> Sizes:
    """Lists each array of a tree with its format, bytes and bits a weight.

    Arrays may be `jax.ShapeDtypeStruct`s. Leaves that are no arrays are left out.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxquant import quantize
        >>> sizes({"b": jnp.zeros(64), "w": quantize(jnp.ones((64, 128)), "int4")})
        path  format   shape   bytes  bits a weight
        b     float32  64      256    32.00
        w     int4     64×128  4,352  4.25
        4,608 bytes, 4.47 bits a weight
    """
    refuse_hidden_arrays(tree, "list the sizes")
    found: list[Size] = []
    first: dict[int, str] = {}
    for keys, leaf in jax.tree.flatten_with_path(tree, is_prepared)[0]:
        if not (is_prepared(leaf) or is_array(leaf)):
            continue
        path, count = key_path(keys), math.prod(leaf.shape)
        nbytes = leaf.nbytes if is_prepared(leaf) else count * leaf.dtype.itemsize
        name = "ozaki" if is_prepared(leaf) else str(leaf.dtype)
        name = leaf.spec if isinstance(leaf, QArray) else name
        tied = first.get(id(leaf))
        if not isinstance(leaf, jax.ShapeDtypeStruct):  # One of these may describe many arrays.
            first.setdefault(id(leaf), path)
        bits = 8 * nbytes / max(count, 1)
        found.append(Size(path, name, tuple(leaf.shape), nbytes * (tied is None), bits, tied))
    return Sizes(found)

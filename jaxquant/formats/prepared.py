"""`Prepared`: the base class of weights that were quantized, or split for Ozaki, ahead of time."""

import abc
import dataclasses
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jaxquant.formats.layout import Layout


class Prepared(abc.ABC):
    """A pytree that stands for a float array of `dtype`, stored as (..., rows, K) by `layout`."""

    layout: Layout
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it stands for."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of all arrays held."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"{self} is no plain array. Decorate the function that uses it with "
            "jq.with_precision, or use jq.dot_general or .dequantize()."
        )

    __jax_array__ = __matmul__ = __rmatmul__ = __getitem__ = _refuse

    @abc.abstractmethod
    def dequantize(self) -> jax.Array:
        """The array it stands for, of `shape` and `dtype`."""

    def with_layout(self, layout: Layout) -> Self:
        """The same storage standing for another array; `layout.storage_shape` must not change."""
        if layout.storage_shape != self.layout.storage_shape:
            raise ValueError(
                f"{self} is stored as {self.layout.storage_shape}, not {layout.storage_shape}."
            )
        return dataclasses.replace(self, layout=layout)  # type: ignore[type-var]

    @abc.abstractmethod
    def regroup(self, stored: tuple[int, ...]) -> Self | None:
        """The stored array reshaped, keeping K, with an identity layout.

        Returns None if scales that span several rows do not allow it.
        """

    @abc.abstractmethod
    def take(self, index: int | jax.Array) -> Self:
        """Entry `index` of the first stored axis, of three or more, with an identity layout."""

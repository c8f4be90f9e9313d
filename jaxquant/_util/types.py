"""Names for the types that annotations all over the package need."""

from typing import Any, TypeAlias

import jax

Shape: TypeAlias = tuple[int, ...]
# A position along an axis, which may be traced.
Index: TypeAlias = int | jax.Array
# Anything with a shape and a dtype: an array, or only its type.
Shaped: TypeAlias = jax.Array | jax.ShapeDtypeStruct | jax.core.ShapedArray
# Any nesting of JAX's containers, and any JSON value. A type checker cannot express either.
PyTree: TypeAlias = Any
Json: TypeAlias = Any

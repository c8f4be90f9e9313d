"""Products by a user's own function of two matrices, as `jq.custom` asks for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxquant._util.warnings import brief
from jaxquant.backends import Selector
from jaxquant.contraction import Contraction
from jaxquant.formats.static import Static
from jaxquant.schemes.base import Fields, Scheme


def _name(product: Any) -> str:
    product = getattr(product, "func", product)  # A partial has no name.
    return str(getattr(product, "__name__", type(product).__name__))


@dataclasses.dataclass(frozen=True)
class CustomScheme(Scheme):
    """Hands each matrix product of a contraction to `product(x, w)`.

    Attributes:
        weight: The side that is `w`.
        differentiated: Whether JAX differentiates `product`, which may then close over tracers.
    """

    kind = "custom"
    options = ("product", "differentiated")
    runs_users_code = True

    product: Callable[[jax.Array, jax.Array], jax.Array]
    weight: int
    differentiated: bool

    @classmethod
    def grammar(cls) -> str:
        return "jq.custom(function)"

    @classmethod
    def read(cls, text: str) -> None:
        if text.startswith("custom"):
            raise ValueError("A function has no spec: pass jq.custom(function) itself.")

    @classmethod
    def spell(cls, p: Fields) -> str:
        return f"custom({_name(p.product)})"

    @classmethod
    def price(cls, p: Fields) -> float:
        return 4

    @classmethod
    def of(cls, p: Fields, weights: tuple[bool, bool]) -> "CustomScheme":
        assert p.product is not None
        return cls(p.product, int(weights != (True, False)), p.differentiated)

    @property
    def row_local(self) -> bool:
        return False

    def check(self, c: Contraction) -> None:
        (_, m, k), n = c.matrix_shape(1 - self.weight), c.matrix_shape(self.weight)[1]
        x, w, wanted = (jax.ShapeDtypeStruct(shape, c.dtype) for shape in ((m, k), (k, n), (m, n)))
        traced, result = jax.make_jaxpr(lambda x, w: self.product(x, w), return_shape=True)(x, w)
        got = getattr(result, "shape", None), getattr(result, "dtype", None)
        if got != (wanted.shape, wanted.dtype):
            told = brief(result) if None in got else f"{got[1]}{list(result.shape)}"
            raise ValueError(
                f"given x of {c.dtype}{[m, k]} and w of {c.dtype}{[k, n]}, the function must "
                f"return {c.dtype}{[m, n]}, but it returned {told}."
            )
        if not self.differentiated and any(isinstance(x, jax.core.Tracer) for x in traced.consts):
            raise ValueError(
                "the function closes over a traced value. Pass straight_through=False to custom, "
                "and write the derivative that you want with jax.lax.stop_gradient. It must then "
                "be a forward product, outside any function with custom derivative rules."
            )

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Static | None = None
    ) -> jax.Array:
        matrices = [c.matrix(x, side).astype(c.dtype) for side, x in enumerate((lhs, rhs))]
        x, w = matrices[1 - self.weight], matrices[self.weight].swapaxes(1, 2)
        result = jax.vmap(self.product)(x, w) if c.batch(0) else self.product(x[0], w[0])[None]
        return (result if self.weight else result.swapaxes(1, 2)).reshape(c.out_shape)

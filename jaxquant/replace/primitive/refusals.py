"""Clear errors for the transformations that cannot handle a replaced product: jet and sparsify."""

import sys
from typing import Any, NoReturn


def _jet(*args: Any, call: Any, **_: Any) -> NoReturn:
    raise NotImplementedError(
        f"jet cannot expand a product that with_precision has replaced ({call.config.forward}). "
        "Put the decorator outside, so that the products of the series are replaced too: "
        "jq.with_precision(plan)(lambda x, series: jet(fn, (x,), (series,)))."
    )


def _sparsify(*args: Any, call: Any, **_: Any) -> NoReturn:
    raise NotImplementedError(
        f"sparsify reached a product that with_precision has replaced ({call.config.forward}), "
        "which takes dense arrays only. Call todense() on the operand, or put the decorator "
        "outside: jq.with_precision(plan)(sparsify(fn)) keeps the sparse products native."
    )


def register(primitive: Any) -> None:
    """Adds the rules to those of the two modules that are imported: importing them is slow."""
    if jet := sys.modules.get("jax.experimental.jet"):
        jet.jet_rules[primitive] = _jet
    if sparse := sys.modules.get("jax.experimental.sparse.transform"):
        sparse.sparse_rules_bcoo[primitive] = sparse.sparse_rules_bcsr[primitive] = _sparsify

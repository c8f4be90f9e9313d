"""The figures that every speed study gives for each candidate: time, spread, memory and error."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

import jaxquant as jq
from benchmarks.timing import Row, cores, race, spread

# The rows of a result that are compared with the reference.
CHECKED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to do a piece of work.

    Attributes:
        facts: Further columns of its row.
        comparable: Whether `run` returns the work's result. A bare product does not.
    """

    run: Callable[[], Any]
    facts: Row = dataclasses.field(default_factory=dict)
    comparable: bool = True

    @classmethod
    def compiled(cls, function: Callable[..., Any], *args: Any, comparable: bool = True) -> Self:
        """Compiles `function`, and notes the memory of its arguments and of its temporaries."""
        executable = jax.jit(function).lower(*args).compile()
        facts = {"operands MB": megabytes(args)}
        if memory := executable.memory_analysis():
            facts["workspace MB"] = memory.temp_size_in_bytes / 1e6
        return cls(functools.partial(executable, *args), facts, comparable)

    @classmethod
    def prepared(
        cls,
        function: Callable[..., Any],
        spec: str | jq.Plan,
        params: Any,
        x: Any,
        backend: str = "auto",
    ) -> Self:
        """`function(params, x)` under `spec`, with its weights prepared ahead of time."""
        plan = jq.Plan(spec, backend=backend)
        small = jq.quantize_weights(function, plan, params, x)
        own = cls.compiled(jq.with_precision(plan)(function), small, x)
        return cls(own.run, {"backend": backends(function, plan, small, x), **own.facts})


def backends(function: Callable[..., Any], plan: Any, *args: Any) -> str:
    """Those that the listing gives for the replaced sites."""
    sites = jq.contractions(function, plan, *args)
    return ", ".join(sorted({site.backend for site in sites if site.reason is None}))


def session(model: bytes) -> Any:
    """ONNX Runtime's session for a serialized model."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = cores()
    # Spinning threads would take the cores from the next candidate.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, settings)


def megabytes(tree: Any) -> float:
    """Of all arrays in a pytree, with 4-bit types counted as packed."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) for x in arrays) / 8e6


def relative_error(exact: np.ndarray) -> Callable[[Any], float]:
    """The error of a result's first rows, in the Frobenius norm, given their exact values."""
    return lambda result: float(
        np.linalg.norm(np.asarray(result[: len(exact)]) - exact) / np.linalg.norm(exact)
    )


def product_error(lhs: Any, rhs: Any) -> Callable[[Any], float]:
    """`relative_error` against NumPy's float64 product."""
    return relative_error(np.asarray(lhs[:CHECKED_ROWS], np.float64) @ np.asarray(rhs, np.float64))


def compare(
    work: str,
    candidates: Mapping[str, Candidate],
    error: Callable[[Any], float],
    rounds: int,
    rivals: Mapping[str, str] | None = None,
    column: str = "over its rival",
) -> list[Row]:
    """A row for each candidate. They take turns, and speed-ups are over the first.

    `rivals` names another candidate for some, and `column` then has the speed-up over that one.
    """
    times = race({name: candidate.run for name, candidate in candidates.items()}, rounds, 0.1)
    first = next(iter(times.values()))
    second = {
        name: {column: times[name].speedup_over(times[rival])}
        for name, rival in (rivals or {}).items()
        if rival in times
    }
    return [
        {
            "work": work,
            "candidate": name,
            "ms": times[name].median * 1e3,
            "spread": spread(times[name]),
            "speed-up": times[name].speedup_over(first),
            **second.get(name, {}),
            **({"error": error(candidate.run())} if candidate.comparable else {}),
            **candidate.facts,
        }
        for name, candidate in candidates.items()
    ]

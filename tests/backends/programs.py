"""Products with prepared weights as shapes, and what a compiled program makes of them."""

import functools
import re

import jax
import jax.numpy as jnp

import jaxquant as jq

# The backends whose products of plain arrays can be called one by one.
CHOICES = ["xla", "interpret:gpu", "interpret:tpu"]


def dense(w, x):
    return x @ w


@functools.cache
def arguments(spec, m, k, n, dtype=jnp.bfloat16):
    """The weight, prepared, and the rows."""
    format = jq.ContractionPrecision.parse(spec).formats[0]
    w = jax.eval_shape(lambda: jq.quantize(jnp.zeros((k, n), dtype), format, axis=0))
    return w, jax.ShapeDtypeStruct((*(m if isinstance(m, tuple) else (m,)), k), dtype)


def products(program):
    """The operands' types of each matrix product in a compiled program, and its line."""
    types, found = {}, []
    for line in program.splitlines():
        if named := re.match(r"\s*(?:ROOT )?(%\S+) = \(?(\w+)\[", line):
            types[named[1]] = named[2]
        call = re.search(r" (dot|scaled-dot|custom-call)\((%[^,]+), (%[^,)]+)", line)
        if call and (call[1] != "custom-call" or '"__cublas' in line):
            found.append((f"{types[call[2]]} {types[call[3]]}", line))
    return found

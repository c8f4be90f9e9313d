"""JAX's own solvers, with nothing added but the decorator."""

import numpy as np
import pytest

import jaxquant as jq
from examples import ozaki_solvers


@pytest.mark.parametrize("name", ["LFAT5", "west0067"])
def test_a_badly_scaled_system_is_solved(x64, shared, name):
    job = ozaki_solvers.linear_system(shared / f"data/matrices/{name}.mtx")
    sites = jq.contractions(job.function, "ozaki", *job.args)
    assert any(site.reason is None for site in sites)
    solution = np.asarray(jq.with_precision("ozaki")(job.function)(*job.args))
    # The solvers stop at a relative 2-norm of 1e-13, and the error is in the maximum norm.
    assert job.error(solution) <= 1e-13 * np.sqrt(len(solution))

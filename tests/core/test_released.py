"""What released versions stored still loads, and what they offered is still there.

The files in `released/` were made by those versions. Never write them again with a later one.
"""

import enum
import inspect
import json
import pkgutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_array_equal

import jaxquant as jq
from tests.core.released import make
from tests.formats.common import same_bits

RELEASED = Path(__file__).parent / "released"
FP4 = [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6]


def on_grid(levels, block=32, scales=(0.25, 2, 0.5)):
    """A (32, 2) weight whose blocks each span the levels, times a power of two of their own.

    Rounding leaves it as it is, so it is its own expected value.
    """
    k, n = np.indices((32, 2))
    picks = np.select([k % block == 0, k % block == 1], [0, -1], (7 * k + n) % len(levels))
    return np.float32(np.take(levels, picks) * np.take(scales, k // block + n))


WEIGHTS = {
    "int8": on_grid(range(-127, 128)),
    "int3": on_grid(range(-3, 4)),
    "int4/16": on_grid(range(-7, 8), 16),
    "uint4/16": on_grid(range(-5, 11), 16),
    "fp8": on_grid([-448, -1.125, 2**-9, 0, 52, 448]),
    "mxfp4": on_grid(FP4),
    "nvfp4": on_grid(np.multiply(FP4, 448), 16),
    "lut(-1;0.25;1)": on_grid([-1, 0.25, 1]),
}
# The plan was calibrated on inputs whose largest magnitude is 127 / 8.
RULES = {":w": "int8", "*": "native"}
WIDE = np.float32([[8191, -8191], [-8191, 8191], [3, 5]])


def dense(params, x):
    return x @ params["w"]


@pytest.fixture(scope="module")
def stored():
    return jq.load(RELEASED / "0.1.0.safetensors")


def test_the_whole_tree_loads(stored):
    assert list(stored) == ["formats", "ozaki", "plan", "plain"]
    assert list(stored["formats"]) == list(WEIGHTS)
    array, *rest = stored["plain"]
    assert (array.dtype.name, array.tolist(), rest) == ("bfloat16", [1.5, -2], [None, 3, "text"])


@pytest.mark.parametrize("format", WEIGHTS)
def test_a_stored_array_has_its_values(stored, format):
    q = stored["formats"][format]
    assert q.format == jq.Format.parse(format)
    assert_array_equal(q.dequantize(), WEIGHTS[format], strict=True)


def test_stored_ozaki_planes_still_multiply(stored):
    # With its floats blanked, only the stored planes can give the product.
    blanked = jax.tree.map(lambda x: 0 * x if x.dtype == np.float32 else x, stored["ozaki"])
    x = np.float32([[8191, 8190, 1]])
    exact = x.astype(np.int64) @ WIDE.astype(np.int64)
    assert_array_equal(jq.with_precision("ozaki2:8")(dense)(blanked, x), exact)
    assert_array_equal(stored["ozaki"]["w"].dequantize(), WIDE)


def test_a_stored_plan_keeps_its_rules_and_scales(stored):
    plan, w = stored["plan"], WEIGHTS["int8"]
    assert plan.with_statics({}) == jq.Plan(RULES, backward="fp8", min_flops=2)
    x = np.linspace(-20, 20, 32, dtype=np.float32)
    expected = np.clip(np.rint(8 * x), -127, 127) / 8 @ w
    assert_array_equal(
        jq.with_precision(plan)(dense)({"w": stored["formats"]["int8"]}, x), expected
    )


@pytest.fixture(scope="module", params=[1, 2])
def old(request):
    """A format version, and the tree that its release saved by `released/make.py`."""
    path = RELEASED / f"version-{request.param}.safetensors"
    with pytest.raises(ValueError, match="without layer/activation"):
        jq.load(path)
    record = json.loads(safetensors.safe_open(path, "numpy").metadata()["jaxquant.tree"])
    return request.param, jq.load(path, like=outline(record))


def outline(record):
    """A `like` for a stored tree, with `abs` in place of each leaf."""
    if "items" not in record:
        return None if record.get("value", 0) is None else abs
    items = {key: outline(child) for key, child in record["items"]}
    return {"dict": items, "list": [*items.values()], "tuple": (*items.values(),)}[record["kind"]]


def test_old_plain_leaves_and_plans_come_back(old):
    version, tree = old
    found, expected = dict(tree["plain"]), make.plain(version)
    pairs = zip(found.pop("arrays"), expected.pop("arrays"), strict=True)
    assert all(same_bits(*pair) for pair in pairs) and found == expected
    assert tree["plans"] == make.plans(version) and tree["plans"][0].keep_quantized is True
    assert tree["key"] == jax.random.key(7) and tree["layer"]["activation"] is abs
    assert same_bits(tree["layer"]["bias"], make.W[0, :2])
    if version > 1:
        first, second = tree["references"]
        assert isinstance(first, jax.Ref) and first is second and first[...].tolist() == [0, 1, 2]
        assert tree["arrays"]["given"][0].given == ("scale",)


def test_old_arrays_have_the_values_that_their_release_gave(old):
    version, tree = old
    formats = [name for n in range(1, version + 1) for name in make.FORMATS[n]]
    assert [tree["arrays"][name][0].format for name in formats] == [*map(jq.Format.parse, formats)]
    decoded = jax.jit(lambda arrays: {name: q.dequantize() for name, (q, _) in arrays.items()})
    for name, found in decoded(tree["arrays"]).items():
        # An offset may be added with or without rounding the product first.
        q, expected = tree["arrays"][name]
        slack = 2.0**-23 * np.ptp(make.W) * bool(q.format.offset)
        np.testing.assert_allclose(found, expected, rtol=0, atol=slack, err_msg=name)


@pytest.mark.slow
def test_old_prepared_weights_and_scales_give_the_products_that_their_release_gave(old):
    tree, w, x = old[1], make.W[:, :32], make.W[:, 32:64]
    cases = [(spec, *tree["prepared"][spec], x) for spec in make.PREPARED]
    plan, product = tree["calibrated"]
    for precision, weight, expected, inputs in [*cases, (plan, w, product, 2 * x)]:
        found = jq.with_precision(precision)(make.dense)(weight, inputs)
        # Two float32 sums of 32 terms, each with a few roundings of its scales.
        assert (np.abs(found - expected) <= 80 * 2.0**-24 * np.abs(inputs) @ np.abs(w).T).all()


def calls(parameters):
    """The shortest and the fullest calls that were allowed, by position and by keyword.

    A parameter is spelled `name`, `name=` if it has a default, and with a leading `/` or `*` if it
    is only positional or only a keyword. Variadic ones are `*` and `**`.
    """
    named = [p for p in parameters if p not in ("*", "**")]
    for given in (named, [p for p in named if not p.endswith("=")]):
        for by_keyword in (False, True):
            leading = [p for p in given if p[0] == "/" or (p[0] != "*" and not by_keyword)]
            args = [p.strip("/=") for p in leading] + ["*"] * ("*" in parameters and not by_keyword)
            keywords = [p.strip("*=") for p in given if p not in leading]
            yield args, {name: name for name in keywords + ["**"] * ("**" in parameters)}


def fault(name, released):
    """`released` is an enum member's value, a callable's parameters, or None."""
    owner, _, last = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    if last in getattr(owner, "__dataclass_fields__", ()):
        return None
    if not hasattr(owner, last):
        return "is gone"
    current = getattr(owner, last)
    if isinstance(current, enum.Enum):
        return None if current.value == released else f"is no longer {released}"
    for args, keywords in calls(released) if released is not None else ():
        try:
            bound = inspect.signature(current).bind(*args, **keywords)
        except TypeError as error:
            return str(error)
        order = [p.strip("=") for p in released if p[0] not in "/*"]
        if any(x in order and x != taker for taker, x in bound.arguments.items()):
            return "takes its arguments in another order"
    return None


def test_released_names_take_the_released_arguments():
    names = json.loads((RELEASED / "0.1.0.json").read_text(encoding="utf-8"))
    faults = {name: fault(name, released) for name, released in names.items()}
    assert not {name: text for name, text in faults.items() if text}

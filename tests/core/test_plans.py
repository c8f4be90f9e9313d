"""Specs and plans: what they accept, what they refuse, and how they are stored."""

import copy
import dataclasses
import pickle
import re

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxquant as jq
from jaxquant import ContractionPrecision, Kind, OzakiVariant, Plan, Rescaling
from jaxquant.formats.static import Grid, Static
from jaxquant.plan import SiteStatic

parse = ContractionPrecision.parse


@pytest.mark.parametrize(
    ("spec", "kind", "variant", "parameter", "text"),
    [
        ("native", Kind.NATIVE, None, 0, "native"),
        (" INT8\n", Kind.QUANTIZE, None, 8, "int8"),
        ("int2", Kind.QUANTIZE, None, 2, "int2"),
        ("w=int4,a=int4", Kind.QUANTIZE, None, 4, "int4"),
        ("w=int4/128,a=int8", Kind.QUANTIZE, None, 4, "w=int4/128,a=int8"),
        ("w=nf4", Kind.QUANTIZE, None, 4, "w=nf4"),
        ("w=int16,a=int16", Kind.QUANTIZE, None, 16, "w=int16,a=int16"),
        ("fp8+rotate+smooth", Kind.QUANTIZE, None, 8, "fp8+smooth+rotate"),
        ("ozaki", Kind.OZAKI, OzakiVariant.MODULAR, 0, "ozaki2"),
        ("ozaki1", Kind.OZAKI, OzakiVariant.SLICING, 0, "ozaki1"),
        ("Ozaki1:7", Kind.OZAKI, OzakiVariant.SLICING, 7, "ozaki1:7"),
        ("ozaki2:16", Kind.OZAKI, OzakiVariant.MODULAR, 16, "ozaki2:16"),
    ],
)
def test_specs(spec, kind, variant, parameter, text):
    p = parse(spec)
    assert (p.kind, p.variant, p.parameter, str(p)) == (kind, variant, parameter, text)
    assert parse(text) == p and hash(parse(text)) == hash(p)


@pytest.mark.parametrize(
    ("spec", "nearest"),
    [
        *((spec, None) for spec in ("int9", "int8:3", "mxint4", "q4_k_m", "w=int4,a=fp9")),
        *((spec, None) for spec in ("ozaki2:99", "ozaki+smooth", "int8+gptq", "w8a4")),
        ("int16", "w=int16,a=int16"),
        ("ozaki:4", "ozaki2:4"),
        ("ozaki1:0", "ozaki1"),
        ("natve", "native"),
        ("W4A16-ASYM", "w=uint4/128"),
        ("int4:128", "int4/128"),
        ("w=float8_e4m3fn/128,a=fp16", "w=fp8/128,a=f16"),
        ("int8+smoth", "int8+smooth"),
        ("nvfp4+hadamard", "nvfp4+rotate"),
        ("w=int4/128, a=int8", "w=int4/128,a=int8"),
    ],
)
def test_a_bad_spec_gets_a_short_message_and_no_suggestion_of_another_meaning(spec, nearest):
    with pytest.raises(ValueError, match="is not a precision spec") as error:
        jq.with_precision(spec)
    message = str(error.value)
    assert re.findall("Did you mean '(.*)'", message) == [nearest] * bool(nearest)
    assert len(message) < 300 and ("ozaki1[:slices]" in message) == (nearest is None)


PIECES = ["int", "ozaki", "fp8", "mx", "w=", "a=", "smooth", "native", *"1280:/,+ x٣"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_text_parses_back_or_suggests_what_does(text):
    try:
        p = parse(text)
    except ValueError as error:
        p = parse((re.findall("Did you mean '(.*?)'", str(error)) or ["native"])[0])
    assert parse(str(p)) == p


def test_built_precisions_equal_parsed_ones():
    assert ContractionPrecision(Kind.QUANTIZE) == parse("int8")
    assert dataclasses.replace(parse("int8"), parameter=3) == parse("int3")
    assert ContractionPrecision(Kind.OZAKI, parameter=9) == parse("ozaki2:9")
    assert parse(jq.Format.parse("mxfp4")) == parse("mxfp4")
    with pytest.raises(ValueError, match="2 to 8 bits"):
        ContractionPrecision(Kind.QUANTIZE, parameter=9)
    with pytest.raises(TypeError, match="parse"):
        ContractionPrecision("int8")
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse("int8").parameter = 4


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        ({"*mlp*": "int9"}, {}, r"rule for '\*mlp\*'.*int9"),
        ({3: "int8"}, {}, "glob"),
        (8, {}, "A precision is a spec"),
        ("int8", {"backend": "cuda"}, "one of auto"),
        ("int8", {"min_flops": -1}, "0 or more"),
        ("int8", {"rescaling": "fast"}, "Rescaling.DIRECT"),
        ("int8", {"weights": {"w": 1}}, "position or keyword"),
        ("int8", {"backward": ("int8",) * 3}, "input gradient, weight gradient"),
    ],
)
def test_bad_plans_are_refused(rules, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Plan(rules, **options)


def test_a_bad_count_names_its_site():
    f = jq.with_precision("ozaki2:1")(lambda p, x: x @ p["w"])
    with pytest.raises(ValueError, match=r"site ':w' \(.*test_plans.py.*moduli"):
        f.trace({"w": jnp.ones((4096, 2))}, jnp.ones(4096))


def test_a_plan_is_an_immutable_value():
    rules = {"*head*": "native", "*": "int8"}
    plan = Plan(rules, backward=("fp8", "native"), weights=(0, "p"), rescaling=Rescaling.DIRECT)
    rules["*"] = "int4"
    assert str(plan.precision_at("mlp")) == "int8"
    assert eval(repr(plan)) == plan == Plan(plan)
    assert Plan(plan, min_flops=5) == plan.replace(min_flops=5) != plan
    assert Plan({"*": "int8", "*head*": "native"}) != Plan({"*head*": "native", "*": "int8"})
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.backend = "xla"

    scale = np.float32([1, 2])
    static = plan.with_statics({"a": SiteStatic(Static(Grid(scale)), (2,))})
    assert pickle.loads(pickle.dumps(static)) == copy.deepcopy(static) == static != plan
    scale[0] = 5
    assert static != plan.with_statics({"a": SiteStatic(Static(Grid(scale)), (2,))})
    assert len({plan, Plan(plan), static}) == 2

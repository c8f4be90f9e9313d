"""Plans from a command line."""

import json
from collections.abc import Mapping

import jaxquant as jq


def read_plan(
    text: str, patterns: tuple[str, ...] = ("*",), others: Mapping[str, str] | None = None
) -> jq.Plan:
    """A spec, a JSON object from patterns to specs, or the path of a saved plan.

    A spec alone applies to the sites that match `patterns`, and is joined by the rules `others`.
    """
    if text.endswith(".safetensors"):
        return jq.Plan(jq.load(text))
    if not text.lstrip().startswith("{"):
        return jq.Plan(dict.fromkeys(patterns, text) | dict(others or {}))
    try:
        return jq.Plan(json.loads(text))
    except json.JSONDecodeError as error:
        example = '{"*head*": "native", "*": "int8"}'
        raise ValueError(f"--plan is not JSON ({error}). Write it as {example!r}.") from None

"""Plans from a command line."""

import json

import jaxquant as jq


def read_plan(text: str, patterns: tuple[str, ...] = ("*",)) -> jq.Plan:
    """A spec, a JSON object from patterns to specs, or the path of a saved plan.

    A spec alone applies to the sites that match `patterns`.
    """
    if text.endswith(".safetensors"):
        return jq.Plan(jq.load(text))
    if not text.lstrip().startswith("{"):
        return jq.Plan(dict.fromkeys(patterns, text))
    try:
        return jq.Plan(json.loads(text))
    except json.JSONDecodeError as error:
        example = '{"*head*": "native", "*": "int8"}'
        raise ValueError(f"--plan is not JSON ({error}). Write it as {example!r}.") from None

"""What a user can name."""

import inspect

import jaxquant as jq


def test_the_types_that_public_calls_return_are_public():
    functions = [f for name in jq.__all__ if inspect.isfunction(f := getattr(jq, name))]
    returned = [f.__annotations__.get("return") for f in functions]
    own = [t for t in returned if inspect.isclass(t) and t.__module__.startswith("jaxquant")]
    # The rows of those that are tables.
    own += [row for t in own if issubclass(t, tuple) for row in t.__orig_bases__[0].__args__[:1]]
    assert {jq.Sites, jq.Site} <= set(own)
    assert [t for t in own if t.__name__ not in jq.__all__] == []

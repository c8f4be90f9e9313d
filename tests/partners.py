"""Libraries that we test with, and that may lag behind the newest jax.

Where one does not import, what needs it is skipped with the reason. With `JAXQUANT_NEED_PARTNERS=1`
it fails instead, and one leg of `.ci/run` sets that.
"""

import importlib
import os
import re
from types import ModuleType

import pytest

PARTNERS = ("aqt", "chex", "equinox", "flax", "haiku", "keras", "lineax", "optax", "orbax", "qwix")


def partner(name: str) -> ModuleType:
    """Imports a module, as in `nnx = partner("flax.nnx")`. Call it inside the test."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # A library that lags behind jax may raise anything.
        import jax

        reason = f"{name} does not import on jax {jax.__version__}: {error!r}"
    if os.environ.get("JAXQUANT_NEED_PARTNERS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def partners_of(code: str) -> None:
    """Calls `partner` for each one that a page of the manual or a doctest imports."""
    statement = r"^\s*(?:from ([\w.]+) )?import (.+)"
    for package, names in re.findall(statement, code, re.MULTILINE):
        for name in re.findall(r"(?:^|,)[\s(]*([\w.]+)", names.partition("#")[0]):
            if (package or name).partition(".")[0] in PARTNERS:
                module = partner(package or name)
                if package and not hasattr(module, name):
                    partner(f"{package}.{name}")

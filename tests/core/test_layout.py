"""Imports point one way."""

import ast
from pathlib import Path

import jaxquant

ROOT = Path(jaxquant.__file__).parent
# From the bottom up.
LAYERS = [
    ["files", "notices", "progress", "tables", "timing"],
    ["formats", "narrowing"],
    ["contraction", "multiword"],
    ["backends"],
    ["interpreter", "schemes"],
    ["precision"],
    ["plan", "sites"],
    ["primitive", "stored"],
    ["replacer"],
    ["transform"],
    ["exact", "storage", "products", "trees"],
    ["ptq"],
    ["analysis", "interchange"],
    ["cli"],
    ["__main__", "__init__"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_downwards():
    wrong = []
    for path in ROOT.rglob("*.py"):
        owner = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(path):
            package, _, rest = name.partition(".")
            used = rest.partition(".")[0] or "__init__"
            upward = package == "jaxquant" and used != owner and LEVEL[used] >= LEVEL[owner]
            if upward or name.startswith("jax._src"):
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not wrong

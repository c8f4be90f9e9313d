"""The boundaries that docs/internals.md describes are the code's."""

import ast
import collections
import functools
import graphlib
import re
from pathlib import Path

import pytest

import jaxquant
from jaxquant.jaxprs.primitives import MOVING

ROOT = Path(jaxquant.__file__).parent
# From the bottom up.
LAYERS = [
    ["_util", "jaxprs"],
    ["formats"],
    ["contraction", "multiword", "tracking"],
    ["strided"],
    ["backends", "linalg", "interpreter"],
    ["schemes"],
    ["precision"],
    ["plan", "sites"],
    ["replace"],
    ["transform"],
    ["api"],
    ["ptq"],
    ["analysis", "interchange"],
    ["models"],
    ["cli"],
    ["__main__", "__init__"],
]
# The hosts of a job agree on their kernels through this. Without it they all use XLA.
PRIVATE = {"jax._src.distributed.global_state"}
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports(path):
    for node in nodes_of(path):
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
            if upward or (name.startswith("jax._src") and name not in PRIVATE):
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not wrong


_KEEP = "tracking.keep_quantized"
# Each folder, what it may not import, and the exceptions to that.
SEAMS = [
    ("interpreter", "formats", ["formats.layout", "formats.prepared"]),
    ("schemes", "jaxprs", []),
    ("schemes", "interpreter", []),
    ("schemes", "tracking", []),
    ("backends/common", "backends", ["backends.base", "backends.common", "backends.traits"]),
    ("backends/pallas", "backends.xla", []),
    ("backends/pallas", "backends.cpu", []),
    ("backends/xla", "backends.cpu", []),
    ("backends/xla", "backends.pallas", []),
    ("backends/cpu", "backends.pallas", []),
    # What its kernels cannot do, it hands to XLA's backend as a whole.
    ("backends/cpu", "backends.xla", ["backends.xla.Xla"]),
    # These round or decode, and the interpreter only hands equations to them.
    ("interpreter", "tracking.writes", []),
    ("interpreter", "tracking.codes", ["tracking.codes.look_up"]),
    ("interpreter", _KEEP, [f"{_KEEP}.decode_p", f"{_KEEP}.value_of_codes"]),
]


@pytest.mark.parametrize(("folder", "forbidden", "allowed"), SEAMS)
def test_a_seam_is_not_crossed(folder, forbidden, allowed):
    def within(name, package):
        return f"{name}.".startswith(f"jaxquant.{package}.")

    paths = list((ROOT / folder).rglob("*.py"))
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in imports(path)
        if within(name, forbidden) and not any(within(name, each) for each in allowed)
    ]
    assert paths and not wrong


def test_only_the_backends_import_one_of_them():
    own = re.compile(r"jaxquant\.backends\.((xla|cpu|pallas)\b|.*\b(Xla\w*|Cpu|Gpu|Tpu)$)")
    outside = (p for p in ROOT.rglob("*.py") if p.relative_to(ROOT).parts[0] != "backends")
    assert not [f"{p} imports {name}" for p in outside for name in imports(p) if own.match(name)]


def words_in(folder):
    """The names, attributes, imported names and strings in a folder's code."""
    others = {path.name for path in ROOT.iterdir()} - {folder}
    fields = "id", "attr", "name", "value"
    words = (getattr(node, field, None) for _, node in code_outside(*others) for field in fields)
    return {word for word in words if isinstance(word, str)}


def test_the_interpreter_neither_rounds_nor_decodes():
    forbidden = {"QArray", "quantize", "dequantize", "decoded", "codes", "format"}
    assert not words_in("interpreter") & forbidden


def test_a_scheme_reads_no_equations_and_names_no_backend():
    assert not words_in("schemes") & {"eqns", "jaxpr", "xla", "pallas", "BACKENDS"}


def test_no_second_table_lists_the_primitives_that_move_data():
    def listed(node):
        return {getattr(x, "value", None) for x in node.elts if isinstance(x, ast.Constant)}

    tables = (x for x in code_outside("jaxprs") if isinstance(x[1], ast.Set | ast.Tuple | ast.List))
    assert not [f"{path}:{node.lineno}" for path, node in tables if len(listed(node) & MOVING) > 2]


def test_only_one_module_knows_where_a_loop_keeps_its_operands():
    parts = r"num_carry|ft_in|(cond|body)_(nconsts|jaxpr)"
    wrong = [
        f"{path}:{node.lineno}"
        for path, node in code_outside("jaxprs")
        if isinstance(node, ast.Constant) and re.fullmatch(parts, str(node.value))
    ]
    assert not wrong


def test_few_modules_lie_loose_and_each_says_what_it_is_for():
    assert len(list(ROOT.glob("*.py"))) <= 8
    assert not [path for path in ROOT.rglob("*.py") if not ast.get_docstring(nodes_of(path)[0])]


def test_a_class_name_has_one_meaning():
    names = collections.Counter(
        node.name
        for path in ROOT.rglob("*.py")
        for node in nodes_of(path)[0].body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    # Each Pallas device provides its own `Tiles`, as `pallas/kernels.py` says.
    assert [name for name, count in names.items() if count > 1] == ["Tiles"]


def module_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_circle():
    paths = {module_of(path): path for path in ROOT.rglob("*.py")}

    def source(name):
        """`from a.b import c` reads the module a.b.c if there is one, and else a.b."""
        return name if name in paths else name.rpartition(".")[0]

    graph = {name: set(map(source, imports(path))) & set(paths) for name, path in paths.items()}
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


def code_outside(*folders):
    """Each node of the package's code, less docstrings, that lies outside these folders."""
    for path in ROOT.rglob("*.py"):
        if (name := path.relative_to(ROOT)).parts[0] not in folders:
            nodes = nodes_of(path)
            prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
            yield from ((name, node) for node in nodes if id(node) not in prose)


def test_no_platform_is_named_outside_the_backends():
    platform = re.compile(r"(\w*_)?(cpu|gpu|tpu|cuda|rocm|hopper)(_\w*)?", re.IGNORECASE)
    wrong = [
        f"{path}:{node.lineno} names {name}"
        for path, node in code_outside("backends")
        for field in ("id", "attr", "arg", "name", "value")
        if isinstance(name := getattr(node, field, None), str) and platform.fullmatch(name)
    ]
    assert not wrong


def test_nothing_outside_the_schemes_branches_on_a_kind():
    kind = r"\bKind\.|\bkind\.(name|value)\b|'(NATIVE|QUANTIZE|OZAKI)'"
    wrong = [
        f"{path}:{node.lineno}"
        for path, node in code_outside("schemes")
        if isinstance(node, ast.Compare | ast.MatchValue | ast.Dict | ast.Set)
        and re.search(kind, ast.unparse(node))
    ]
    assert not wrong

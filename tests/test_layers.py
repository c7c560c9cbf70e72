"""The package's imports go one way. Those inside functions count, and those for types do not."""

import ast
import graphlib
from pathlib import Path

import pytest

import prefetch

PACKAGE = Path(prefetch.__file__).parent
# A layer imports only itself and those before it. The core is all that is not named here.
# `optimize` hands a loader that Accelerate has prepared to that integration.
LAYERS = {"vision": 1, "integrations": 2, "vision.api": 3, "cli": 4, "__main__": 4}


def statements(node):
    """The import statements below `node` that can run."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from statements(child)


def lineage(name):
    """A dotted name, and each package above it."""
    parts = name.split(".")
    return {".".join(parts[: count + 1]) for count in range(len(parts))}


def imports_of(module, source):
    """The names that a module imports, with the packages that Python then runs first."""
    found = set()
    for node in statements(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            assert not node.level, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            if (public := name.removeprefix("prefetch.")) in prefetch.__all__:
                name = f"{getattr(prefetch, public).__module__}.{public}"
            found |= {name} | (lineage(name) - lineage(module))
    return found


def graph_of(sources):
    """For each module, those of `sources` that it imports."""
    graph = {}
    for module, source in sources.items():
        names = imports_of(module, source)
        # A name that is no module comes from the module above it.
        graph[module] = {name if name in sources else name.rpartition(".")[0] for name in names}
        graph[module] &= sources.keys() - {module}
    return graph


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def upward_imports(graph):
    def layer(module):
        name = module.removeprefix("prefetch.")
        return LAYERS.get(name) or LAYERS.get(name.partition(".")[0], 0)

    pairs = ((module, other) for module in graph for other in graph[module])
    return sorted(f"{a} imports {b}" for a, b in pairs if layer(b) > layer(a))


@pytest.fixture(scope="module")
def graph():
    def name_of(file):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    return graph_of({name_of(file): file.read_text("utf-8") for file in PACKAGE.rglob("*.py")})


def test_there_is_no_import_circle(graph):
    assert "prefetch.engine.engine" in graph["prefetch.loader"]
    assert circle_in(graph) is None


def test_no_layer_imports_one_above_it(graph):
    assert upward_imports(graph) == []


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        ("def load():\n    from prefetch.vision import api", True),
        ("import prefetch.vision.api", True),
        ("from prefetch import optimize", True),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    from prefetch.vision.api import enable", True),
        ("if TYPE_CHECKING:\n    from prefetch.vision.api import enable", False),
    ],
)
def test_each_way_to_import_is_seen(source, counts):
    graph = graph_of({"prefetch.loader": source, "prefetch.vision.api": "import prefetch.loader"})
    assert bool(circle_in(graph)) == bool(upward_imports(graph)) == counts

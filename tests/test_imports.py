"""Imports run one way, also those inside functions."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in (ROOT, ROOT / "training", ROOT / "flows")
    for path in folder.glob("wsi_*/**/*.py")
}


def imports(depth=None):
    """What each of our modules imports of the others; with `depth`, each package as one."""
    found = defaultdict(set)
    for module, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                whole = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                target = whole if whole in MODULES else whole.rpartition(".")[0]
                importer, imported = (".".join(name.split(".")[:depth]) for name in (module, target))
                if target in MODULES and importer != imported:
                    found[importer].add(imported)
    return found


def test_no_module_or_package_imports_itself_by_way_of_others():
    for depth in (None, 3, 2):
        order = list(TopologicalSorter(imports(depth)).static_order())
        assert order.index("wsi_engine.errors") < order.index("wsi_engine.api")


def test_the_engine_knows_neither_training_nor_flows():
    assert imports(1) == {"wsi_training": {"wsi_engine"}, "wsi_flows": {"wsi_engine"}}


def test_only_the_interfaces_use_the_pipeline():
    users = {name for name, used in imports(2).items() if "wsi_engine.pipeline" in used}
    assert {name for name in users if name.startswith("wsi_engine")} == {"wsi_engine.api", "wsi_engine.cli"}

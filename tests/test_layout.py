"""The package's structure: what imports what, and what is installed."""

import ast
import graphlib
import tomllib

import anyloader as al
from anyloader import recipes
from anyloader import transforms as T
from tests.helpers import ROOT, run_script


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["anyloader"] * (parts[0] == "adapters") + [*parts]).removesuffix(".__init__")


MODULES = {
    module_name(path): path
    for folder in ("anyloader", "adapters")
    for path in (ROOT / folder).rglob("*.py")
    if "anyloader/adapters" not in str(path.relative_to(ROOT))
}


def imported(node):
    """Every module that the code under `node` may import when it runs."""
    if isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        inner = (f"{node.module}.{each.name}" for each in node.names)
        yield from (name if name in MODULES else node.module for name in inner)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


IMPORTS = {name: set(imported(ast.parse(path.read_text()))) for name, path in MODULES.items()}


def test_there_is_no_import_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("anyloader.sampler.plan") < order.index("anyloader.adapters.torch")


def test_only_the_adapters_import_a_framework():
    for name, modules in IMPORTS.items():
        used = {each.split(".")[0] for each in modules} & {"torch", "jax", "grain", "lightning"}
        assert not used or name.startswith("anyloader.adapters."), name


def test_every_public_name_loads_without_any_extra():
    run_script("""
        import sys
        for extra in "torch jax grain pyarrow av lmdb tokenizers sentencepiece fsspec".split():
            sys.modules[extra] = None
        from anyloader import *
        from anyloader.cli import check, preview, bench, parity, pack, index
        from anyloader.transforms import *
        assert "numba" not in sys.modules
    """)


def test_the_stubs_export_what_they_import():
    for package in (al, T):
        stub = ast.parse((ROOT / package.__name__.replace(".", "/") / "__init__.pyi").read_text())
        assert sorted(ast.literal_eval(stub.body[-1].value)) == sorted(package.__all__)
    assert al.recipes is recipes


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {name for name, path in MODULES.items() if path.stem == "__init__"}

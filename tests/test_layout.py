"""The package's structure: what imports what, and what it exports."""

import ast
import graphlib
import re
from collections import Counter

import pytest

import anyloader as al
from anyloader import recipes
from anyloader import transforms as T
from tests.helpers import ROOT, run_script

# From the bottom up. A package may import only those on earlier lines.
LAYERS = [
    ["_core"],
    ["_storage"],
    ["_media", "_text", "_workers"],
    ["_jobs", "sampler"],
    ["transforms"],
    ["_dataset"],
    ["_sources"],
    ["_orders"],
    ["_batch"],
    ["_loader"],
    ["recipes", "_packing"],
    ["_config"],
    ["adapters"],
    ["_inspection", "testing"],
    ["_cli"],
    ["__main__"],
]
LEVELS = {package: level for level, packages in enumerate(LAYERS) for package in packages}
REFERENCE = ROOT / "docs" / "reference.md"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "anyloader").rglob("*.py")
}


def imported(node, for_types):
    """Every module that the code under `node` imports, also inside functions."""
    if isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        inner = (f"{node.module}.{each.name}" for each in node.names)
        yield from (name if name in MODULES else node.module for name in inner)
    elif for_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child, for_types)


def imports(for_types):
    return {
        name: set(imported(ast.parse(path.read_text()), for_types))
        for name, path in MODULES.items()
    }


def package_of(module):
    return module.partition(".")[2].partition(".")[0]


ALL_IMPORTS = imports(for_types=True)


def test_every_package_has_a_layer():
    assert {package_of(name) for name in MODULES} - {""} == LEVELS.keys()


@pytest.mark.parametrize("package", LEVELS)
def test_imports_run_downward(package):
    """The top of the package exports every layer, so nothing inside may import from it either."""
    upward = [
        f"{name} imports {other}"
        for name, others in ALL_IMPORTS.items()
        for other in others
        if package_of(name) == package != package_of(other)
        and other.partition(".")[0] == "anyloader"
        and LEVELS.get(package_of(other), len(LAYERS)) >= LEVELS[package]
    ]
    assert not upward


def test_there_is_no_import_cycle():
    order = list(graphlib.TopologicalSorter(imports(for_types=False)).static_order())
    assert order.index("anyloader.sampler._plan") < order.index("anyloader.adapters.torch")


def test_only_the_adapters_import_a_framework():
    for name, modules in ALL_IMPORTS.items():
        used = {each.split(".")[0] for each in modules} & {"torch", "jax", "grain", "lightning"}
        assert not used or name.startswith("anyloader.adapters."), name


def test_the_tests_mirror_the_packages():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}
    assert folders - {"examples", "released"} <= {package.lstrip("_") for package in LEVELS}


def test_only_the_documented_modules_have_names_without_an_underscore():
    public = {name.removeprefix("anyloader.") for name in MODULES if "._" not in name}
    listed = re.findall(
        r"^\| `[^`]*?anyloader[. ](?:import )?([\w.]+)", REFERENCE.read_text(), re.M
    )
    assert public - {"anyloader", "adapters", "sampler"} == set(listed) - {"as"}


def test_every_public_name_loads_without_any_extra():
    run_script("""
        import sys
        for extra in "torch jax grain pyarrow av lmdb tokenizers sentencepiece fsspec".split():
            sys.modules[extra] = None
        from anyloader import *
        from anyloader._cli import check, preview, bench, parity, pack, index
        from anyloader.transforms import *
        assert "numba" not in sys.modules
    """)


def test_the_stubs_export_what_they_import():
    for package in (al, T):
        stub = ast.parse((ROOT / package.__name__.replace(".", "/") / "__init__.pyi").read_text())
        assert sorted(ast.literal_eval(stub.body[-1].value)) == sorted(package.__all__)
    assert al.recipes is recipes


def test_no_class_name_means_two_things():
    names = Counter(
        node.name.lstrip("_")
        for path in MODULES.values()
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    # These two are one thing, written for each of two frameworks.
    assert {name for name in names if names[name] > 1} == {"DataLoader", "LoaderCallback"}

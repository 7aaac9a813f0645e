"""Every public name is documented, its examples run, and the manual's signatures are true."""

import ast
import doctest
import inspect
import re
import sys
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType
from typing import Unpack, get_args, get_origin

import pytest

from anyloader import Order
from scripts.manual import public_methods, public_names
from tests.docs_data import reference
from tests.helpers import ROOT
from tests.test_docs import PAGES, blocks


@cache
def defined():
    """The parsed source. As a variable, every other test's loader would hash it in each epoch."""
    return dict(public_names())


PUBLIC = {
    name: resolve_name(name)
    for name in defined()
    if ".transformers." not in name or find_spec("transformers")
}
CALLABLES = [name for name, value in PUBLIC.items() if callable(value)]
METHODS = {
    f"{name}.{method.name}": getattr(PUBLIC[name], method.name)
    for name in PUBLIC
    for method in public_methods(defined()[name])
    if method.is_function
}
EVERYTHING = PUBLIC | METHODS
WITH_ARGUMENTS = [
    *CALLABLES,
    *(name for name in METHODS if ".Dataset." in name and "__" not in name),
]
# Users never call these two constructors, and the other classes take their base's arguments.
NOT_OURS_TO_DESCRIBE = ("Dataset", "Pixels", "Order", "Trainer", "TrainerMixin", "Tokenizer")


def parameters(value):
    if isinstance(value, type) and issubclass(value, Exception):
        return []
    return [each for each in inspect.signature(value).parameters.values() if each.name != "self"]


def described(value):
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", inspect.getdoc(value), re.M)
    return set(re.findall(r"^    \**(\w+):", "".join(sections), re.M))


@pytest.mark.parametrize("name", defined())
def test_it_has_a_docstring_and_an_example(name):
    docstring = defined()[name].docstring
    assert docstring
    assert name not in CALLABLES or "\nExamples:\n    >>> " in docstring.value


@pytest.mark.parametrize("name", WITH_ARGUMENTS)
def test_it_describes_each_argument(name):
    value = EVERYTHING[name]
    if name.rpartition(".")[2] in NOT_OURS_TO_DESCRIBE:
        return
    named = {each.name for each in parameters(value) if each.kind != each.VAR_KEYWORD}
    assert not named - described(value)
    if "Args:" in value.__doc__ and named == {each.name for each in parameters(value)}:
        assert not described(value) - named - set(dir(value))


@pytest.mark.parametrize("name", [name for name in PUBLIC if defined()[name].is_class])
def test_each_member_is_in_the_reference_or_has_an_underscore(name):
    """The entry may be that of a public base class, or of `Order`, which is a protocol."""
    value, offered = PUBLIC[name], set()
    for other, base in PUBLIC.items():
        if base is Order and "schedule" in dir(value):
            offered.add("schedule")
        elif any(base is each for each in value.__mro__):
            offered |= described(base) | {each.name for each in public_methods(defined()[other])}
    visible = {member for member in defined()[name].all_members if not member.startswith("_")}
    assert not visible - offered


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    reference.prepare_examples(folder := tmp_path_factory.mktemp("examples"))
    return folder


@pytest.mark.parametrize(
    "name", [name for name in [*CALLABLES, *METHODS] if ">>> " in (EVERYTHING[name].__doc__ or "")]
)
def test_its_example_runs(name, files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setitem(sys.modules, "__main__", program := ModuleType("__main__"))
    exec(*blocks(ROOT / "docs/reference.md", "python"), vars(program))
    if ".adapters." in name:
        adapter = ".".join(EVERYTHING[name].__module__.split(".")[:3])
        exec(f"from {adapter} import *", vars(program))
    text = EVERYTHING[name].__doc__
    assert "+SKIP" not in text
    example = doctest.DocTestParser().get_doctest(text, vars(program), name, None, None)
    assert (
        not doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example).failed
    )


def find(written):
    """The public things that a name in the manual, such as `T.Resize` or `data.map`, may mean."""
    owner, _, name = written.rpartition(".")
    owners = {"al": "anyloader", "T": "anyloader.transforms"}
    owners |= {"data": "anyloader.Dataset", "loader": "anyloader.Loader"}
    if not owner:
        return [PUBLIC[each] for each in CALLABLES if each.endswith(f".{name}")]
    if owner in ("al", "T"):
        assert f"{owners[owner]}.{name}" in PUBLIC, f"{written} does not exist"
    return [value for each, value in EVERYTHING.items() if each == f"{owners.get(owner)}.{name}"]


def parsed(text):
    """Arguments as a call, in which a signature's `*` is `_star=0`. None if they are no Python."""
    text = re.sub(r"(^|(?<=, ))\*,", "_star=0,", text.removesuffix(", ..."))
    try:
        call = ast.parse(f"f({text})").body[0].value
    except SyntaxError:
        return None
    return call if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) else None


def mismatch(call, value):
    """What is untrue of a call, or of a signature, which is a call of the parameters' own names."""
    actual = {each.name: each for each in parameters(value)}
    for each in list(actual.values()):
        if each.kind == each.VAR_KEYWORD:
            if get_origin(each.annotation) is not Unpack:
                return None
            actual |= dict.fromkeys(get_args(each.annotation)[0].__annotations__)
    written = [each for each in call.keywords if each.arg not in (None, "_star")]
    if unknown := [each.arg for each in written if each.arg not in actual]:
        return f"it has no argument {unknown}"
    order = [name for name, each in actual.items() if each and each.kind != each.KEYWORD_ONLY]
    given = [each.id for each in call.args if isinstance(each, ast.Name)]
    has_star = any(each.arg == "_star" for each in call.keywords)
    defaults = [is_default(each.value, actual[each.arg]) for each in written]
    is_signature = has_star or (len(defaults) > 1 and sum(defaults) > len(defaults) / 2)
    if not is_signature:
        return None
    if wrong := [each.arg for each, right in zip(written, defaults, strict=True) if not right]:
        return f"it has other defaults for {wrong}"
    for each in call.keywords:
        if each.arg in (None, "_star"):
            break
        given.append(each.arg)
    return None if given == order[: len(given)] else f"its positional arguments are {order}"


def is_default(node, parameter):
    try:
        value = eval(ast.unparse(node), {})
    except NameError:
        return False
    return parameter is not None and value == parameter.default


def untrue_calls(text):
    for name, inside in re.findall(r"`([\w.]+)\(([^`]*)\)`", text.replace("\n", " ")):
        values, call = find(name), parsed(inside)
        if values and call and all(problems := [mismatch(call, value) for value in values]):
            yield f"{name}({inside}): {problems[0]}"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name != "CHANGELOG.md"], ids=lambda p: p.name
)
def test_signatures_in_the_manual_match_the_code(page):
    assert not list(untrue_calls(page.read_text()))


@pytest.mark.parametrize(
    "text",
    [
        "`T.MixUp(alpha=1.0, num_classes=None)`",
        "`Resize(size, *, rounding='ceil')`",
        "`al.mix(datasets, weight=3)`",
        "`al.mix(sets, *, epoch_size=None)`",
    ],
)
def test_a_wrong_signature_is_found(text):
    assert len(list(untrue_calls(text))) == 1

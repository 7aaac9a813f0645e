"""Build the manual as a site, with an API reference from the docstrings.

The pages link to the README, the examples and the source by relative paths, so that they also work
in the repository. The site is therefore built from a copy of all those, laid out in the same way.
"""

import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import griffe
import yaml

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/manual"
COPIED = ["docs", "examples", "benchmarks", "anyloader", "*.md", "LICENSE"]

# Each module whose `__all__` is public, and the title of its page in the reference.
MODULES = {
    "anyloader": "Datasets and loaders",
    "anyloader.transforms": "Transforms",
    "anyloader.recipes": "Recipes",
    "anyloader.adapters.torch": "PyTorch",
    "anyloader.adapters.grain": "JAX and Grain",
    "anyloader.adapters.lightning": "Lightning",
    "anyloader.adapters.accelerate": "Accelerate",
    "anyloader.adapters.transformers": "Hugging Face Trainer",
    "anyloader.testing": "Testing",
}
# The names of `anyloader` that come from these packages have pages of their own.
TOPICS = {"_sources": "Sources", "_orders": "Orders", "sampler": "Orders", "_config": "Configs"}


def public_names() -> Iterator[tuple[str, griffe.Object]]:
    """The full name of everything public, and its definition. Nothing is imported for this."""
    package = griffe.load("anyloader", search_paths=[ROOT])
    for name in MODULES:
        module = package.modules_collection[name]
        for member in sorted(map(str, module.exports), key=str.lower):
            found = module[member].final_target if module[member].is_alias else module[member]
            if not found.is_module:
                yield f"{name}.{member}", found


def public_methods(found: griffe.Object) -> list[griffe.Object]:
    """The methods and properties that a class adds for users, which are those with a docstring."""
    if not found.is_class:
        return []
    return [
        member
        for name, member in found.members.items()
        if (not name.startswith("_") or name in ("__call__", "__getitem__", "__len__"))
        and not member.is_alias
        and member.docstring
    ]


def write_reference(folder: Path) -> list[Path]:
    entries = defaultdict(list)
    for name, found in public_names():
        module = name.rpartition(".")[0]
        topic = TOPICS.get(found.path.split(".")[1]) if module == "anyloader" else None
        members = [each.name for each in public_methods(found)] or "false"
        entries[topic or MODULES[module]].append(
            f"::: {name}\n    options:\n      members: {members}\n      toc_label: {found.name}\n"
        )
    folder.mkdir()
    pages = []
    for title in dict.fromkeys([MODULES["anyloader"], *TOPICS.values(), *MODULES.values()]):
        if not entries[title]:
            sys.exit(f"No public name belongs to the page {title}. Correct TOPICS in {__file__}.")
        pages.append(page := folder / f"{title.lower().replace(' ', '-')}.md")
        page.write_text("\n".join([f"# {title}\n", *entries[title]]))
    return pages


def navigation(sections: dict[str, list[str]], source: Path, reference: list[Path]) -> list[object]:
    """Each page goes to the first section with a pattern that matches it."""
    seen, menu = set(reference), ["README.md"]
    for title, patterns in sections.items():
        pages = [page for each in patterns for page in sorted(source.glob(f"docs/{each}.md"))]
        pages = [page for page in dict.fromkeys(pages) if page not in seen]
        seen.update(pages)
        pages += reference if "reference" in patterns else []
        if pages:
            menu.append({title: [str(page.relative_to(source)) for page in pages]})
    return [*menu, "CHANGELOG.md", "CONTRIBUTING.md"]


def main() -> None:
    shutil.rmtree(BUILD, ignore_errors=True)
    (source := BUILD / "source").mkdir(parents=True)
    for path in (path for pattern in COPIED for path in ROOT.glob(pattern)):
        if path.is_dir():
            shutil.copytree(path, source / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, source)
    config = yaml.safe_load((ROOT / "docs/site.yml").read_text())
    reference = write_reference(source / "docs/api")
    config["nav"] = navigation(config.pop("sections"), source, reference)
    (BUILD / "mkdocs.yml").write_text(yaml.safe_dump(config, sort_keys=False))
    subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=BUILD, check=True)
    print(f"Open {BUILD / 'site/index.html'}")


if __name__ == "__main__":
    main()

"""Kernels are compiled once for a machine, and trouble with their cache costs only time."""

import errno
import fcntl
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

import numba
import pytest

from anyloader._cli import main
from anyloader._core import jit, kernel_cache
from tests.helpers import start_script

SOURCE = """
from numba import int64
from anyloader._core.jit import kernel

@kernel((int64,))
def times(value):
    return 2 * value
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, and an empty temporary folder behind it."""
    (tmp_path / "sums.py").write_text(SOURCE)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    # Numba reads its settings from the environment again whenever it compiles.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    numba.config.reload_config()
    yield tmp_path / "numba/anyloader"
    monkeypatch.undo()
    sys.modules.pop("sums", None)
    numba.config.reload_config()


def load(folder):
    """The kernel, as a new process would have it."""
    spec = importlib.util.spec_from_file_location("sums", folder.parent.parent / "sums.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules["sums"] = module
    return module.times


def compiles(folder):
    times = load(folder)
    assert times(21) == 42
    return bool(times.stats.cache_misses)


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_kernel_compiles_at_its_first_use_and_never_again(folder):
    load(folder)
    assert not folder.exists()
    assert [compiles(folder), compiles(folder)] == [True, False]
    with pytest.raises(TypeError, match="No matching definition"):
        load(folder)("text")


def test_a_damaged_entry_is_compiled_and_saved_again(folder):
    compiles(folder)
    (entry,) = folder.glob("*.nbc")
    whole = entry.read_bytes()
    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + b"oops" + whole[middle + 4 :]):
        entry.write_bytes(damaged)
        assert [compiles(folder), compiles(folder)] == [True, False]


def test_a_change_in_an_imported_module_is_noticed(monkeypatch):
    def digest():
        kernel_cache._source_digest.cache_clear()
        return kernel_cache._source_digest(jit.PACKAGE / "_media/kernels/filters.py")

    before, source = digest(), kernel_cache._source
    for name, matters in (("simd.py", True), ("color.py", True), ("warp.py", False)):
        monkeypatch.setattr(
            kernel_cache, "_source", lambda p, n=name: source(p) + b"\n" * (p.name == n)
        )
        assert (digest() != before) == matters
    kernel_cache._source_digest.cache_clear()


def test_a_full_disk_costs_only_time(folder, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", failing(errno.ENOSPC))
    assert [compiles(folder), compiles(folder)] == [True, True]
    assert {path.name for path in folder.iterdir()} == {"announced"}


def test_a_filesystem_without_locks_still_keeps_kernels(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    assert [compiles(folder), compiles(folder)] == [True, False]


def test_a_lock_that_is_never_released_costs_only_time(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.EAGAIN))
    monkeypatch.setattr(kernel_cache, "_PATIENCE_SECONDS", 0.1)
    assert compiles(folder)


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    compiles(folder)
    for name in ("mkdir", "write_bytes", "touch"):
        monkeypatch.setattr(Path, name, failing(errno.EROFS))
    assert not compiles(folder)


def test_the_temporary_folder_stands_in_unless_others_can_write_to_it(folder, caplog):
    folder.parent.write_text("A file, so that no folder can be made here.")
    assert [compiles(folder), compiles(folder)] == [True, False]
    (private,) = Path(tempfile.gettempdir()).iterdir()
    private.chmod(0o777)
    caplog.set_level("WARNING", kernel_cache.logger.name)
    assert compiles(folder)
    assert "Set NUMBA_CACHE_DIR" in caplog.text


def test_processes_that_start_together_compile_once_and_say_so_once(folder):
    script = """
        import sys
        from sums import times
        print(flush=True)
        sys.stdin.read()
        print(times(21), len(times.stats.cache_misses))
    """
    reading, writing = os.pipe()
    processes = [start_script(script, cwd=folder.parent.parent, stdin=reading) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    os.close(writing)
    os.close(reading)
    printed, said = zip(*(process.communicate(timeout=200) for process in processes), strict=True)
    assert sorted(printed) == ["42 0\n", "42 0\n", "42 1\n"]
    assert "".join(said).count("is compiling") == 1


def test_warmup_compiles_ahead_or_says_that_it_could_not_save(folder, monkeypatch, capsys):
    monkeypatch.setattr(jit, "all_kernels", lambda: [load(folder)])
    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", failing(errno.ENOSPC))
        assert main(["warmup"]) == 2
    assert "could not be saved" in capsys.readouterr().err
    assert main(["warmup", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["folder"] == str(folder)
    assert not compiles(folder)


def test_warmup_reaches_every_kernel():
    """Each kernel declares its types, or else is a helper that is compiled into one that does."""
    kernels = jit.all_kernels()
    sources = [path.read_text() for path in jit.PACKAGE.rglob("*.py")]
    assert len(kernels) >= sum(source.count("\n@kernel(") for source in sources) > 0
    assert not any("njit(" in source or "@njit" in source for source in sources)
    reached = [each for each in kernels if each.declared]
    for caller in reached:  # It grows as it is walked.
        reached += [each for each in named_by(caller.py_func) if each not in reached]
    assert not [each for each in kernels if each not in reached]


def named_by(function):
    """The kernels among the globals that a function uses, and the attributes of those modules."""
    codes, names = [function.__code__], set()
    for code in codes:
        names |= set(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, type(code))]
    found = [function.__globals__.get(name) for name in names]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    found += [
        vars(each).get(name) for each in found if isinstance(each, type(os)) for name in names
    ]
    return {each for each in found if isinstance(each, jit.Kernel)}


def test_a_helper_that_python_calls_is_refused_and_does_not_crash():
    double = jit.helper()(lambda value: 2 * value)
    with pytest.raises(TypeError, match="Call it from a kernel"):
        double(1)

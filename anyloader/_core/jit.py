"""How every kernel is compiled: at its first use, and once for each machine."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

import numba
from numba.core import sigutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from anyloader._core.kernel_cache import PACKAGE, KernelCache

_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy"}


class Kernel(CPUDispatcher):
    """A function that Numba compiles. One with `declared` signatures takes no other types."""

    def __init__(
        self, function: Callable[..., Any], declared: list[Any], options: dict[str, Any]
    ) -> None:
        super().__init__(function, locals={}, targetoptions=options)
        self.declared = declared
        self._cache = KernelCache(function, dict(options))

    def prepare(self) -> None:
        """Compile the declared signatures, or load them from disk."""
        with global_compiler_lock:
            if self.declared and self._can_compile:
                for signature in self.declared:
                    self.compile(signature)
                self.disable_compile()

    @property
    def is_saved(self) -> bool:
        """Whether another process would find all of its declared signatures on disk."""
        return all(self._cache.holds(each, self.targetctx) for each in self.declared)

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock:
            if tuple(sigutils.normalize_signature(signature)[0]) in self.overloads:
                return super().compile(signature)
            with self._cache.turn(signature, self.targetctx):
                return super().compile(signature)

    def _compile_for_args(self, *arguments: Any, **named: Any) -> Any:
        """Numba calls this when Python calls the kernel with types that it has no code for."""
        if not self.declared:
            return super()._compile_for_args(*arguments, **named)
        self.prepare()
        return self

    def get_call_template(self, arguments: Any, named: Any) -> Any:
        """Numba calls this when it compiles another kernel that calls this one."""
        self.prepare()
        return super().get_call_template(arguments, named)


class Helper(Kernel):
    """A kernel that only other kernels can call. It compiles in half the time."""

    def __call__(self, *arguments: Any, **named: Any) -> NoReturn:
        # It has no code to take Python's arguments, so Numba would crash the process.
        raise TypeError(f"{self.__name__} is a helper. Call it from a kernel, and not from Python.")

    def get_call_template(self, arguments: Any, named: Any) -> Any:
        # Without this, it would be compiled again for each constant that it is called with.
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), named)


def kernel(signatures: Any = (), **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function a `Kernel`.

    Args:
        signatures: The types of its arguments as a tuple, or a list of such tuples. A kernel that
            Python calls must declare them, so that `anyloader warmup` can compile it. A helper
            that only other kernels call needs none.
        **options: Options of `numba.njit`.
    """
    declared = signatures if isinstance(signatures, list) else [signatures] if signatures else []
    return lambda function: Kernel(function, declared, _OPTIONS | options)


def helper() -> Callable[[Callable[..., Any]], Any]:
    """Make a function a `Helper`."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return lambda function: Helper(function, [], options)


def all_kernels() -> list[Kernel]:
    """The kernels of every module of the package, but those of extras that are not installed."""
    found: dict[Kernel, None] = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        if __name__.encode() not in path.read_bytes():
            continue
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        try:
            module = import_module(".".join(parts).removesuffix(".__init__"))
        except ModuleNotFoundError:
            continue
        found |= {each: None for each in vars(module).values() if isinstance(each, Kernel)}
    return list(found)


def strided(dtype: Any, dimensions: int) -> Any:
    """The type that accepts any array of this dtype and rank, so one compilation serves all."""
    return numba.types.Array(dtype, dimensions, "A", readonly=True)


def contiguous(dtype: Any, dimensions: int) -> Any:
    """The type that accepts a C-contiguous array, whether or not it can be written to."""
    return numba.types.Array(dtype, dimensions, "C", readonly=True)

"""Compile all kernels now, so that no run has to. Use it when you build a container image."""

import argparse
import logging
import time

from tqdm import tqdm

from anyloader._cli.outcome import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments of its own."""


def run(arguments: argparse.Namespace) -> Outcome:
    from anyloader._core import jit, kernel_cache

    kernel_cache.logger.setLevel(logging.ERROR)  # It would recommend this command.
    start = time.perf_counter()
    kernels = [each for each in jit.all_kernels() if each.declared]
    for kernel in tqdm(kernels, "Compiling", unit=" kernels", disable=None):
        kernel.prepare()
    seconds = time.perf_counter() - start
    if not all(kernel.is_saved for kernel in kernels):
        raise OSError(
            f"The compiled kernels could not be saved in {next(kernel_cache.folders())}. Set "
            "NUMBA_CACHE_DIR to a folder that can be written and has room, here and in your runs."
        )
    folder = str(next(each for each in kernel_cache.folders() if any(each.glob("*.nbc"))))
    processor = kernels[0].targetctx.codegen().magic_tuple()[1]
    result = {"kernels": len(kernels), "folder": folder, "processor": processor, "seconds": seconds}
    lines = [
        f"{len(kernels)} kernels are ready in {folder} ({seconds:.0f} s).",
        f"They are for the processor {processor!r}. Another kind of processor compiles its own.",
    ]
    return Outcome(result, lines)

"""Loads kernels on a GPU, from the disk cache if they are there.

Numba's CUDA target takes up to a second to import, so only a compilation imports it.
"""

from functools import cache

from polycore.kernels import disk_cache
from polycore.kernels.cuda import assembler, tiling
from polycore.kernels.cuda.arguments import KernelKey
from polycore.kernels.cuda.driver import Function, Gpu

_REGISTERS_OF_A_BLOCK = 65536  # on every supported card


@cache
def load_sweep(gpu: Gpu, key: KernelKey) -> Function:
    if key.constants is None:
        return _load(gpu, key, tiling.most_threads(key.sweep))
    # An epoch of large batches may end with a small one, which should not wait for a compiler.
    load_sweep(gpu, KernelKey(key.sweep, key.tile))
    return _load(gpu, key, key.constants.threads)


@cache
def load_prepare(gpu: Gpu) -> Function:
    """`scaling.prepare`. It is the smallest kernel, so it also serves to try the toolchain."""
    return _load(gpu, None, tiling.THREADS)


def _load(gpu: Gpu, key: KernelKey | None, threads: int) -> Function:
    """A kernel that is sure to launch in blocks of so many threads."""

    def build() -> tuple[str, bytes]:
        from polycore.kernels.cuda import builds

        with gpu.setting_up():  # Numba compiles device functions for the current context
            if key is None:
                ptx = builds.compile_prepare(gpu.capability)
            else:
                ptx = builds.compile_sweep(key, gpu.capability)
        name = ptx.partition(".entry ")[2].partition("(")[0].strip()
        cubin = assembler.assemble(ptx, gpu.capability)
        # The assembler takes any cap as leave to use more registers, by up to two thirds, which
        # leaves room for fewer blocks. So only a kernel that needs a cap is given one.
        if gpu.most_threads(gpu.load(name, cubin)) < threads:
            cubin = assembler.assemble(ptx, gpu.capability, _REGISTERS_OF_A_BLOCK // threads)
        return name, cubin

    whole_key = key, gpu.capability, assembler.toolkit_versions()
    return gpu.load(*disk_cache.load_or_build("cuda", whole_key, build))

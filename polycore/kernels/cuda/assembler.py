"""Assembles PTX to machine code, because a driver refuses PTX from a toolkit newer than itself."""

from polycore.extras import requires

with requires("cu13", "cu12"):
    import numba_cuda  # without it, `numba.cuda` is Numba's deprecated copy
    from cuda.bindings import nvjitlink


def toolkit_versions() -> tuple[object, ...]:
    """The versions that machine code depends on. NVVM comes in one release with nvJitLink."""
    return numba_cuda.__version__, nvjitlink.version()


def assemble(ptx: str, capability: tuple[int, int], most_registers: int | None = None) -> bytes:
    options = ["-arch=sm_{}{}".format(*capability)]
    if most_registers is not None:
        options.append(f"-maxrregcount={most_registers}")
    linker = nvjitlink.create(len(options), options)
    try:
        source = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "polycore")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        reason = log.rstrip(b"\0").decode(errors="replace").strip()
        raise RuntimeError(f"nvJitLink could not assemble a kernel: {reason or error}") from error
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)

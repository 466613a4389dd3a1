"""Runs the compiled CUDA kernels on a CPU, from the public call down to `cuLaunchKernel`.

Numba, NVVM, nvJitLink and `cuda.bindings` are the real ones. Beneath them:

- `libcuda` stands in for NVIDIA's driver, and refuses what a card's driver would refuse;
- `ptx` and `instructions` translate a kernel's PTX to C, which `cc` compiles;
- `runtime.c` runs its threads, and checks every access and every barrier;
- `arrays` stands in for CuPy, and makes torch's CPU tensors count as CUDA tensors.

It cannot show speed, the order of streams, the real allocators, or what the assembler makes of
the PTX, such as fusing a product with a sum.

The stand-ins last as long as the process, and would mislead TensorFlow and JAX. So the emulator's
tests have a run of their own, with POLYCORE_EMULATOR=1.
"""

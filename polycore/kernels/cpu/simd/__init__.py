"""The vector values that the CPU kernels are written in, as LLVM IR."""

"""The CUDA kernels and their launch. Nothing imports this until an array on a GPU arrives."""

"""The kernels. They check nothing: `polycore.operations` checks whatever reaches them."""

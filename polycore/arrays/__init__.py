"""Arrays as users bring them, and as the kernels take them."""

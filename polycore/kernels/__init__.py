"""The kernels. They check nothing: callers check every shape, dtype and device first."""

"""The former place of `polycore.kernels.disk_cache`."""

from polycore.kernels.disk_cache import _Files, enable

__all__ = ["_Files", "enable"]

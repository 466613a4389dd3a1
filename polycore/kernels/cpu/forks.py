"""Forks. A child has only the thread that forked, so it must inherit no other thread's lock."""

import os
import sys
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from threading import RLock

from numba.core.compiler_lock import global_compiler_lock

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC among Linux's process flags
_importing_process = os.getpid()


@cache
def is_forked() -> bool:
    """Asks the system, because the fork may have come before polycore was imported."""
    if os.getpid() != _importing_process:
        return True
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:  # not Linux
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def in_child(action: Callable[[], object]) -> None:
    """Calls `action` in every forked child."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def wait_for(lock: "RLock") -> "RLock":
    """Makes every fork wait for `lock`, so that a child never sees its work half done."""
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def _unlock_cached_properties() -> None:
    """Before Python 3.12, each `cached_property` has one lock for all the objects of its class."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("polycore.")]
    values = [value for module in modules if module for value in vars(module).values()]
    for owner in (value for value in values if issubclass(type(value), type)):
        for member in vars(owner).values():
            if type(member) is cached_property and owner.__module__.startswith("polycore."):
                member.lock = RLock()  # type: ignore[attr-defined]


in_child(is_forked.cache_clear)
wait_for(global_compiler_lock)
if sys.version_info < (3, 12):
    in_child(_unlock_cached_properties)

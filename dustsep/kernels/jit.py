"""Compile functions with Numba, using the project's options and cache folder."""

import fcntl
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs

# Not fastmath=True: that would make isnan false.
FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}


def _cache_folder() -> str:
    # Numba misses a change to a callee in another file, so the folder is named by all of them.
    here, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(here.parent.rglob("*.py")):
        text = path.read_bytes()
        if path.parent == here or b"dustsep.kernels" in text:
            digest.update(text)
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("dustsep")
    return os.path.join(root, "kernels", digest.hexdigest()[:16])


_CACHE_FOLDER = _cache_folder()
_OPTIONS: dict[str, Any] = {"fastmath": FAST_MATH, "error_model": "numpy", "no_cfunc_wrapper": True}


def _save_one_at_a_time(cache: Any) -> None:
    """Make a Numba cache hold a file lock while it saves compiled code.

    Two processes that save at once can give two signatures one file, and so load the wrong code.
    """
    save = cache.save_overload

    def locked_save(signature: Any, compiled: Any) -> None:
        with suppress(OSError), open(os.path.join(cache.cache_path, "lock"), "a") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            save(signature, compiled)

    cache.save_overload = locked_save


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls. It is cached on disk, and releases the GIL."""
    config: Any = numba.config
    compiled: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    host_folder, config.CACHE_DIR = config.CACHE_DIR, _CACHE_FOLDER
    with suppress(OSError):  # where the folder cannot be made, each run compiles for itself
        os.makedirs(_CACHE_FOLDER, exist_ok=True)
        if os.access(_CACHE_FOLDER, os.W_OK):
            compiled.enable_caching()
            _save_one_at_a_time(compiled._cache)
    config.CACHE_DIR = host_folder
    return cast(Callable[..., Any], compiled)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a part of a kernel, to be inlined wherever a kernel calls it.

    Python cannot call the result. It counts no references, so it must not allocate arrays.
    """
    options = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    compiled: Callable[..., Any] = numba.njit(**options)(function)
    return compiled

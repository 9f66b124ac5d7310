"""Kernels, compiled for the host."""

import ctypes
import fcntl
import hashlib
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

from simulated import BUILD, library

_PRELUDE = Path(__file__).parents[2] / "library/device.h"
_FLAGS = (
    "-std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing"
    " -fsanitize=alignment,bounds,integer-divide-by-zero -fsanitize-undefined-trap-on-error"
)
_SIZES = """
template <class... T> const size_t* parameter_sizes(void (*)(T...)) {
  static const size_t sizes[] = {sizeof(T)..., 0};
  return sizes;
}
#define SIZES(name) extern "C" __attribute__((visibility("default"))) \\
  const size_t* sizes_##name() { return parameter_sizes(name); }
"""


class RawModule:
    def __init__(self, *, code):
        names = re.findall(r"^KERNEL (\w+)", code, re.MULTILINE)
        code += _SIZES + "".join(f"\nSIMULATOR_ENTRY({name}) SIZES({name})" for name in names)
        path = BUILD / f"{hashlib.sha256((_FLAGS + code).encode()).hexdigest()[:16]}.so"
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Ranks want the same file at the same time.
            if not path.exists():
                draft = path.with_suffix(".draft")
                files = [BUILD / "libcuda.so.1", "-include", _PRELUDE, "-xc++", "-", "-o", draft]
                command = ["g++", *_FLAGS.split(), "-Wl,--no-as-needed", *files]
                subprocess.run(command, input=code, text=True, check=True)
                draft.replace(path)
        self._library = ctypes.CDLL(str(path))

    def get_function(self, name):
        entry, sizes = (self._library[f"{each}_{name}"] for each in ("enter", "sizes"))
        function = library.sim_load_function(name.encode(), entry, sizes)
        return SimpleNamespace(kernel=SimpleNamespace(ptr=function))

"""Our GPU kernels: their sources, and their compilation by NVRTC, which CuPy caches on disk."""

import re
from pathlib import Path
from typing import Any

from singa._core import driver
from singa._core.driver import Context, Kernel

_SCALARS = {"int": "i", "long long": "l", "float": "f"}


def sources() -> dict[str, str]:
    """The whole text of each kernel file, by its name."""
    folder = Path(driver.__file__).with_name("kernels")
    common = (folder / "common.cuh").read_text()
    return {
        file.name: common + file.read_text()
        for file in folder.iterdir()
        if file.name.endswith(".cu")
    }


def signatures(source: str) -> dict[str, bytes]:
    """The kinds of each kernel's parameters, as the launcher spells them."""
    return {
        name: "".join(map(_kind, parameters.split(","))).encode()
        for name, parameters in re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source, re.MULTILINE)
    }


def _kind(parameter: str) -> str:
    *words, _name = parameter.split()
    if "*" in parameter:
        return "r" if words[0] == "const" else "w"
    return "s" if words[0][0].isupper() else _SCALARS[" ".join(words)]


class Kernels:
    """Has each kernel as an attribute. A file is compiled when one of its kernels is first used."""

    def __init__(self, cupy: Any, context: Context) -> None:
        self._cupy, self._context = cupy, context

    def __getattr__(self, wanted: str) -> Kernel:
        for source in sources().values():
            if wanted in (kinds := signatures(source)):
                self._context.activate()
                module = self._cupy.RawModule(code=source)
                for name in kinds:
                    function = module.get_function(name).kernel
                    vars(self)[name] = Kernel(self._context, name, function, kinds[name])
                kernel: Kernel = vars(self)[wanted]
                return kernel
        raise AttributeError(f"there is no kernel {wanted}")

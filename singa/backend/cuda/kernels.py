"""Our GPU kernels: their sources, and their compilation by NVRTC, which CuPy caches on disk."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from singa._core import driver
from singa._core.driver import Context, Kernel

_SCALARS = {"int": "i", "long long": "l", "float": "f"}


class Variant(NamedTuple):
    """What a file that includes element.cuh is compiled for."""

    bf16: bool  # bfloat16 activations, rather than float32
    width: int  # The elements of one access.

    @staticmethod
    def dividing(length: int, bf16: bool) -> "Variant":
        """The widest whose width divides this length."""
        wide, single = VARIANTS[2:] if bf16 else VARIANTS[:2]
        return single if length % wide.width else wide


VARIANTS = Variant(False, 4), Variant(False, 1), Variant(True, 8), Variant(True, 1)


def sources(variant: Variant = VARIANTS[0]) -> dict[str, str]:
    """The whole text of each kernel file, by its name."""
    folder = Path(driver.__file__).with_name("kernels")
    headers = {file.name: file.read_text() for file in folder.glob("*.cuh")}
    settings = f"#define BF16 {variant.bf16:d}\n#define WIDTH {variant.width}\n"
    headers["element.cuh"] = settings + headers["element.cuh"]
    return {
        file.name: headers["common.cuh"]
        + re.sub(r'#include "(.+)"', lambda name: headers[name[1]], file.read_text())
        for file in folder.glob("*.cu")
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

    def __init__(self, cupy: Any, context: Context, variant: Variant = VARIANTS[0]) -> None:
        self._cupy, self._context, self._variant = cupy, context, variant

    def __getattr__(self, wanted: str) -> Kernel:
        for source in sources(self._variant).values():
            if wanted in (kinds := signatures(source)):
                self._context.activate()
                module = self._cupy.RawModule(code=source)
                for name in kinds:
                    function = module.get_function(name).kernel
                    vars(self)[name] = Kernel(self._context, name, function, kinds[name])
                kernel: Kernel = vars(self)[wanted]
                return kernel
        raise AttributeError(f"there is no kernel {wanted}")

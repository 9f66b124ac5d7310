"""Builds singa._core. Only a C compiler is needed: oneDNN, CUDA and NCCL are opened at run time."""

import os
import shutil
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

THREADED = [f"singa._core.{source.stem}" for source in Path("src/cpu").glob("*.pyx")]
THREADED.remove("singa._core.dnnl")  # It uses the OpenMP runtime that oneDNN links.


class BuildCore(build_ext):  # type: ignore[misc]
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = os.cpu_count()

    def build_extensions(self) -> None:
        if self.has_openmp():
            for threaded in (each for each in self.extensions if each.name in THREADED):
                threaded.extra_compile_args.append("-fopenmp")
                threaded.extra_link_args.append("-fopenmp")
        super().build_extensions()

    def run(self) -> None:
        super().run()
        # NVRTC compiles the GPU kernels at run time, so they ship as source.
        core = Path(self.get_ext_fullpath("singa._core.tensor")).parent
        shutil.copytree("src/cuda/kernels", core / "kernels", dirs_exist_ok=True)

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <omp.h>\nint main(void) { return omp_get_num_procs(); }\n")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True


def extension(source: Path) -> Extension:
    return Extension(
        f"singa._core.{source.stem}",
        [str(source)],
        include_dirs=["include"],
        depends=sorted(map(str, Path("include/singa").glob("*.h"))),
        # Without contraction a value does not depend on where a vectorised loop meets it.
        extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math"],
        libraries=["dl", "m"],
    )


setup(
    cmdclass={"build_ext": BuildCore},
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("src").glob("*/*.pyx"))],
        build_dir="build/cython",
        include_path=["include"],
        compiler_directives={"language_level": 3, "auto_pickle": False},
    ),
)

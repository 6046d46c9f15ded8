"""Build the files in `kernels` for one device, each when it is first needed."""

import logging
import warnings
from importlib.resources import files

import pyopencl as cl

from hwrt import DeviceError
from hwrt.hardware import DTYPE_CODES, MAX_RANK
from hwrt_opencl.elementwise import OPERATIONS
from hwrt_opencl.steps import LANES, Source

logger = logging.getLogger("hwrt.opencl")

_NAMES = f"""
#define LANES {LANES}
#define MAX_AXES {MAX_RANK}
enum {{ {", ".join(DTYPE_CODES).upper()} }};
enum {{ {", ".join(OPERATIONS)} }};
"""

# Some drivers print remarks at every build, which pyopencl turns into warnings that no user can act on.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


class Compiler:
    """Builds and keeps one device's programs.

    No shape is compiled in, so a device has a few dozen programs at most.
    """

    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._kernels: dict[Source, dict[str, cl.Kernel]] = {}

    def kernels(self, source: Source) -> dict[str, cl.Kernel]:
        if source not in self._kernels:
            logger.debug("building %s.cl %s", *source)
            try:
                program = cl.Program(self._context, _text_of(source.name)).build(f"-w {source.options}")
            except cl.RuntimeError as error:
                raise DeviceError(f"the OpenCL driver cannot build {source.name}.cl: {error}") from None
            self._kernels[source] = {kernel.function_name: kernel for kernel in program.all_kernels()}
        return self._kernels[source]


def _text_of(name: str) -> str:
    folder = files("hwrt_opencl") / "kernels"
    texts = {file: (folder / file).read_text("utf-8") for file in ("prelude.cl", f"{name}.cl")}
    return _NAMES + "".join(f'#line 1 "{file}"\n{text}' for file, text in texts.items())

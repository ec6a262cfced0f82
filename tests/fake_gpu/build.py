"""Compiles the fake driver against the CUDA headers that come with the installed torch and Triton."""

import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "driver"
LIBRARY = "libcuda.so.1"
WORKS_WITHOUT_DEVICE = re.compile(
    r"GetErrorString|GetErrorName|GetLastErrorString|GetVersion|GetProperty|CudartVersion"
    r"|Register(Fat|Function|Var)|UnregisterFat"
    r"|^cudnn(Create|Destroy|Set|Get)[A-Za-z]*(Tensor|Filter|Convolution)[A-Za-z]*(Descriptor|Count|Type)$"
)
"""The entry points that the real libraries keep."""
NVML = (
    "nvmlInit",
    "nvmlInit_v2",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
)
"""torch looks these up at run time, so its libraries do not list them."""


def built_driver():
    """The path of the library. It is kept in the environment, under a hash of what it was built from."""
    packages = _site_packages()
    digest = hashlib.sha256()
    for path in (Path(__file__), *sorted(SOURCES.iterdir()), packages / "torch" / "version.py"):
        digest.update(path.read_bytes())
    folder = Path(sys.prefix) / "fake-gpu" / digest.hexdigest()[:12]
    if not (folder / LIBRARY).exists():
        _build(packages, folder)
    return folder / LIBRARY


def _site_packages():
    torch = importlib.util.find_spec("torch")
    packages = torch and Path(torch.origin).parents[1]
    if not packages or not (packages / "nvidia" / "cu13").is_dir():
        sys.exit("The simulated GPU needs Linux and a build of torch for CUDA 13. ./run --fake-gpu installs one.")
    if missing := [tool for tool in ("g++", "nm") if shutil.which(tool) is None]:
        sys.exit(f"The simulated GPU is compiled on first use, and needs {' and '.join(missing)} for that.")
    return packages


def _build(packages, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        stubs = Path(temporary) / "stubs.cpp"
        stubs.write_text("".join(map(_stub, sorted(_entry_points(packages)))))
        headers = [f"-I{packages / path}" for path in ("nvidia/cu13/include", "triton/backends/nvidia/include")]
        flags = ["-std=c++17", "-O1", "-fPIC", "-shared", f"-Wl,-soname,{LIBRARY}"]
        output = Path(temporary) / LIBRARY
        subprocess.run(["g++", *flags, *headers, *SOURCES.glob("*.cpp"), stubs, "-ldl", "-o", output], check=True)
        for alias in ("libcuda.so", "libnvidia-ml.so.1"):
            (Path(temporary) / alias).symlink_to(LIBRARY)
            (Path(temporary) / alias).replace(folder / alias)
        output.replace(folder / LIBRARY)  # Last, so that another process finds a whole build or none.


def _stub(name):
    """A function that only reports success. It is weak, so a definition in `driver/` replaces it."""
    return f'extern "C" __attribute__((weak)) long {name}() {{ return 0; }}\n'


def _entry_points(packages):
    """All of CUDA's, cuBLAS's and cuDNN's that torch or Triton calls."""
    libraries = [packages / "torch" / "lib" / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    imported = subprocess.run(["nm", "-D", "-u", *libraries], check=True, capture_output=True, text=True).stdout
    of_torch = re.findall(r"\b(?:__)?(?:cuda|cublas|cudnn)\w+", imported)
    launcher = "".join((packages / "triton/backends/nvidia" / name).read_text() for name in ("driver.c", "driver.py"))
    of_triton = re.findall(r"\bcu[A-Z]\w+", launcher)
    return {
        *(name for name in of_torch if not WORKS_WITHOUT_DEVICE.search(name)),
        *(name for name in of_triton if not name.endswith(("_t", "Handle"))),
        *NVML,
    }

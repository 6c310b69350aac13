"""Building the stand-in driver, and the environment in which PyTorch takes it for a GPU."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = PACKAGES / "nvidia/cu13/include"
MORE_HEADERS = PACKAGES / "triton/backends/nvidia/include"  # Some that those include, but lack.

# Compute capability: MiB of memory, and KiB of shared memory for a block. T4, A100 and H100.
CARDS = {75: (15_000, 64), 80: (40_000, 163), 90: (81_000, 227)}

# The real libraries answer these without a device.
REAL = re.compile(
    "cudaGetError|cudaRuntimeGetVersion|cublasLt(GetVersion|MatmulDesc|MatmulPref|MatrixLayout)"
)
GIVES_HANDLE = re.compile(
    "cuda(Stream|Event)Create|cublas(Lt)?Create|cuModuleLoad|cuModuleGetFunction$"
    "|cuDevicePrimaryCtxRetain|__cudaGetKernel|cudaGraphInstantiate"
)
LAUNCHES = re.compile(
    "(cu|cuda|__cuda)Launch(Cooperative)?Kernel|cudaGraphLaunch|cudaMem(set|cpy)"
    r"|cublas(LtMatmul$|\w*([Gg]em[mv]|[Dd]ot))"
)
# NVIDIA's libraries reach the driver through these, and would crash on an empty answer.
FINDS_NO_DEVICE = re.compile("cuGetExportTable|cuGetProcAddress")


def build(folder):
    def compile_(*arguments):
        command = ["gcc", "-fPIC", f"-I{HEADERS}", f"-I{MORE_HEADERS}", *arguments]
        subprocess.run(command, cwd=folder, check=True)

    folder.mkdir(parents=True, exist_ok=True)
    compile_("-c", HERE / "driver.c")
    unwritten = _called() - _symbols("--defined-only", folder / "driver.o")
    stubs = [
        "int stand_in_make_handle(void **), stand_in_launch(void);",
        *map(_stub, sorted(unwritten)),
    ]
    (folder / "stubs.c").write_text("\n".join(stubs))
    compile_("-shared", "-Wl,-soname,libcuda.so.1", "driver.o", "stubs.c", "-o", "libcuda.so.1")


def environment(folder, card):
    memory, shared = CARDS[card]
    inherited = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    return inherited | {
        "STAND_IN_CAPABILITY": str(card),
        "STAND_IN_MEMORY_MIB": str(memory),
        "STAND_IN_SHARED_KIB": str(shared),
        "STAND_IN_DEVICES": "2",
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
        # Kernels that were never run must not reach the caches of real runs.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "CXX": "no-such-compiler",  # Many GPU images have none, and CUDA must not need one.
    }


def _called():
    """What PyTorch imports from the runtime and cuBLAS, and all of the driver, for Triton."""
    libraries = [
        PACKAGES / f"torch/lib/lib{n}.so" for n in ("c10_cuda", "torch_cuda", "torch_python")
    ]
    imported = _symbols("--dynamic", "--undefined-only", *libraries)
    names = set(filter(re.compile("cuda|cublas|__cuda(Push|Pop|Launch|GetKernel)").match, imported))
    for name in re.findall(r"\bcu[A-Z]\w+", (HEADERS / "cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    return {name for name in names if not REAL.match(name)}


def _symbols(*arguments):
    listing = subprocess.check_output(["nm", "--format=posix", *arguments], text=True)
    return set(re.findall(r"^\w+", listing, re.MULTILINE))


def _stub(name):
    if GIVES_HANDLE.match(name):
        return f"int {name}(void **handle) {{ return stand_in_make_handle(handle); }}"
    if LAUNCHES.match(name):
        return f"int {name}(void) {{ return stand_in_launch(); }}"
    return f"int {name}(void) {{ return {100 if FINDS_NO_DEVICE.match(name) else 0}; }}"

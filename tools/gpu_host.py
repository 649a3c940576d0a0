"""Finds this host's GPUs and NVIDIA's libraries, and makes the environment for a pack."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

PACK = Path(__file__).resolve().parent
PROGRAMS = PACK / "bin"
NCCL = "libnccl.so.2"

# NCCL and its plugins use these too, and may need the host's, so ours are only spares.
SPARES = ("libstdc++.", "libgcc_s.", "libibverbs.", "libnl-")

# A launcher around this script would misplace the ranks.
NOT_INHERITED = (
    "RANK",
    "WORLD_SIZE",
    "MASTER_",
    "OMPI_",
    "PMI_",
    "PMIX_",
    "SLURM_",
    "TORCHELASTIC_",
)


Environment = dict[str, str]


class Skip(Exception):
    """Something cannot run here, for the reason given."""


def say(text: str) -> None:
    print(f"run: {text}", flush=True)


def ask_driver() -> None:
    """Exits with 1, saying why, unless there is a GPU. It needs no library but the driver's."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        print(f"there is no NVIDIA driver ({error})")
        sys.exit(1)
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status != 0 or count.value == 0:
        print(f"the NVIDIA driver offers no GPU (CUDA error {status})")
        sys.exit(1)


def candidates(soname: str) -> Iterator[str]:
    for folder in sys.path:
        yield from map(str, sorted(Path(folder).glob(f"nvidia/*/lib/{soname}")))
    yield soname
    for folder in ("lib64", "lib"):
        yield str(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", folder, soname))


def load(soname: str, variable: str, symbol: str) -> tuple[ctypes.CDLL, Path]:
    """Returns the library and its file."""
    named = os.environ.get(variable)
    problems = []
    for candidate in [named] if named else candidates(soname):
        try:
            library = ctypes.CDLL(candidate)
            function = library[symbol]
        except (OSError, AttributeError) as error:
            problems.append(str(error))
            continue
        info = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the file's name.
        ctypes.CDLL(None).dladdr(function, info)
        return library, Path(os.fsdecode(info[0] or candidate)).absolute()
    raise Skip(f"cannot load {soname} ({problems[0]}); {variable} may name its file")


def number_from(library: ctypes.CDLL, function: str) -> int:
    """0 if the library does not say."""
    value = ctypes.c_int()
    with contextlib.suppress(AttributeError):
        library[function](ctypes.byref(value))
    return value.value


def find_gpus(cudart_soname: str) -> tuple[int, Path, Path]:
    """Returns how many there are, and the files of CUDA's runtime and of NCCL."""
    cudart, cudart_file = load(cudart_soname, "CONVENE_CUDART", "cudaGetDeviceCount")
    runtime = number_from(cudart, "cudaRuntimeGetVersion")
    say(f"CUDA {runtime // 1000}.{runtime % 1000 // 10} from {cudart_file}")
    nccl, nccl_file = load(NCCL, "CONVENE_NCCL", "ncclGetVersion")
    version = number_from(nccl, "ncclGetVersion")
    say(f"NCCL {version // 10000}.{version // 100 % 100}.{version % 100} from {nccl_file}")

    count = ctypes.c_int()
    status = cudart.cudaGetDeviceCount(ctypes.byref(count))
    if status != 0 or count.value == 0:
        cudart.cudaGetErrorString.restype = ctypes.c_char_p
        # cudaErrorStubLibrary and cudaErrorInsufficientDriver.
        what = (
            "the NVIDIA driver is missing or too old" if status in (34, 35) else "there is no GPU"
        )
        raise Skip(f"{what} (CUDA error {status}: {cudart.cudaGetErrorString(status).decode()})")
    driver = number_from(cudart, "cudaDriverGetVersion")
    say(f"GPUs: {count.value}, with a driver for CUDA {driver // 1000}.{driver % 1000 // 10}")
    return count.value, cudart_file, nccl_file


def unmet_needs(environment: Environment) -> list[str]:
    """The loader's complaints about libraries that are missing or too old."""
    tracing = {**environment, "LD_TRACE_LOADED_OBJECTS": "1"}
    lines = []
    for program in PROGRAMS.iterdir():
        done = subprocess.run([program], env=tracing, capture_output=True, text=True, check=False)
        lines += (done.stdout + done.stderr).splitlines()
    return [line.split("(required by")[0].strip() for line in lines if "not found" in line]


def prepare(links: Path, cudart_soname: str, cudart: Path, nccl: Path) -> Environment:
    """Links the libraries into one folder, so that no neighbour of theirs is loaded by mistake."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
    path = filter(None, [str(links), os.environ.get("LD_LIBRARY_PATH")])
    environment.update(
        LD_LIBRARY_PATH=":".join(path),
        CONVENE_CUDART=str(cudart),
        CONVENE_NCCL=str(nccl),
        CONTRACT_BACKEND="nccl",
    )
    environment.setdefault("NCCL_DEBUG", "WARN")  # NCCL explains its errors only then.
    if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free < 1 << 30:
        say("/dev/shm has under 1 GiB free, which may be too little for NCCL")
    (links / cudart_soname).symlink_to(cudart)
    (links / NCCL).symlink_to(nccl)

    unused = set((PACK / "lib").iterdir())
    wanted = {library for library in unused if not library.name.startswith(SPARES)}
    while True:
        for library in wanted:
            (links / library.name).symlink_to(library)
        unused -= wanted
        needs = unmet_needs(environment)
        wanted = {library for library in unused if any(library.name in need for need in needs)}
        if not needs:
            return environment
        if not wanted:
            sys.exit(f"run: pack the programs on a system as old as this one: {needs[0]}")

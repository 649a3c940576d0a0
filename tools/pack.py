#!/usr/bin/env python3
"""Usage: pack.py BUILD FOLDER

Puts the GPU programs of a build in a folder that runs on a host with only Python, CUDA and NCCL.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_MEBIBYTES = 60
MANIFEST = "convene-pack.json"
PROGRAMS = ["tools/run/convene-run", "tests/contract/contract", "tools/bench/convene-gpu-bench"]
EXAMPLES = ["examples/decode", "examples/overlap"]

# glibc belongs with the host's loader, and these of NVIDIA's with its driver or are too large.
FROM_THE_HOST = re.compile(
    r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|anl|cuda|cudart|nccl|nvidia-.*))\.so"
)


def libraries_of(programs: list[Path]) -> dict[str, str]:
    """Returns the file of each soname that they need, directly or not."""
    listing = subprocess.run(["ldd", *programs], stdout=subprocess.PIPE, text=True, check=True)
    if missing := re.findall(r"(\S+) => not found", listing.stdout):
        sys.exit(f"pack: the programs need {', '.join(sorted(set(missing)))}, which is not here")
    return dict(re.findall(r"^\s*([^\s/]+) => (.+) \(0x", listing.stdout, re.MULTILINE))


def contents(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def check_replaceable(folder: Path) -> None:
    """Only what an earlier pack put there may be deleted."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        packed = {MANIFEST, *json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        sys.exit(f"pack: {folder} is not an earlier pack, so it is left alone; name a new folder")
    if others := [name for name in contents(folder) if name not in packed]:
        sys.exit(f"pack: {folder / others[0]} is not from an earlier pack; move it away first")


def fill(folder: Path, programs: list[Path]) -> None:
    (folder / "bin").mkdir(parents=True)
    (folder / "lib").mkdir()
    for program in programs:
        subprocess.run(["strip", "-o", folder / "bin" / program.name, program], check=True)
    libraries = libraries_of(programs)
    for soname, file in libraries.items():
        if not FROM_THE_HOST.match(soname):
            shutil.copyfile(file, folder / "lib" / soname)
    shutil.copyfile(Path(__file__).with_name("gpu_run.py"), folder / "run")
    (folder / "run").chmod(0o755)
    for module in ("gpu_cases.py", "gpu_host.py"):
        shutil.copyfile(Path(__file__).with_name(module), folder / module)
    (cudart,) = (soname for soname in libraries if soname.startswith("libcudart.so"))
    manifest = {"cudart": cudart, "files": contents(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    build, folder = (Path(name).resolve() for name in sys.argv[1:])
    check_replaceable(folder)
    programs = [build / name for name in PROGRAMS]
    if missing := [str(program) for program in programs if not program.is_file()]:
        sys.exit(f"pack: {', '.join(missing)} must be built first, with CUDA and NCCL")
    if all((build / name).is_file() for name in EXAMPLES):
        programs += [build / name for name in EXAMPLES]
    else:
        print("pack: leaving out the examples, which are built only with nvcc and g++")

    # Made on the side, so that a failure leaves the earlier pack whole.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch) / "pack"
        fill(staged, programs)
        mebibytes = sum(path.stat().st_size for path in staged.rglob("*")) / (1 << 20)
        if mebibytes > MOST_MEBIBYTES:
            sys.exit(f"pack: it would have {mebibytes:.1f} MiB, and may have {MOST_MEBIBYTES}")
        if folder.exists():
            shutil.rmtree(folder)
        staged.rename(folder)
    print(f"pack: {mebibytes:.1f} MiB in {folder}. Copy it to a host with a GPU, and start its run")


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"pack: {error}")

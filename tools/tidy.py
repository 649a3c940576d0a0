#!/usr/bin/env python3
"""Usage: tidy.py CLANG_TIDY BUILD SOURCE...

Runs clang-tidy over a unity build, and fails if it finds anything, or would skip a source.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def rename_units(build: Path, folder: Path) -> dict[Path, set[Path]]:
    """Returns each unit's sources.

    The analyzer looks into included sources only if the unit has "UnifiedSource" in its name.
    """
    units: dict[Path, set[Path]] = {}
    commands = []
    for entry in json.loads((build / "compile_commands.json").read_text(encoding="utf-8")):
        original = (build / entry["file"]).resolve()
        included = re.findall(r"#include<(.*)>", original.read_text(encoding="utf-8"))
        sources = [(original.parent / name).resolve() for name in included]
        unit = folder / f"UnifiedSource{len(units)}.cpp"
        unit.write_text("".join(f'#include "{source}"\n' for source in sources), encoding="utf-8")
        units[unit] = set(sources)
        command = entry["command"].removesuffix(entry["file"]) + os.path.relpath(unit, build)
        commands.append({"directory": str(build), "command": command, "file": str(unit)})
    (folder / "compile_commands.json").write_text(json.dumps(commands), encoding="utf-8")
    return units


def main() -> None:
    program, build_name, *names = sys.argv[1:]
    build = Path(build_name).resolve()
    folder = build / "tidy"
    folder.mkdir(exist_ok=True)
    wanted = {Path(name).resolve() for name in names if name.endswith(".cpp")}
    # The units that this leaves out are faulty copies of the library's, for the tests.
    units = {unit: own for unit, own in rename_units(build, folder).items() if own <= wanted}
    if skipped := wanted.difference(*units.values()):
        sys.exit(f"no target builds {', '.join(sorted(map(str, skipped)))}")

    def check(unit: Path) -> bool:
        command = [program, "-p", str(folder), "--quiet", str(unit)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            print(done.stdout, done.stderr, sep="", flush=True)
        return done.returncode == 0

    largest_first = sorted(units, key=lambda unit: -len(units[unit]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, largest_first))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Usage: private_gloo.py LIBRARY COPY. Copies Gloo's library into a namespace of convene's own.

PyTorch exports another version of Gloo under the same names, and a process binds each name only
once. Distributions ship Gloo compiled, so the names are changed in the binary: symbols, type names
and the soname. The new name is as long as the old, so nothing moves. It also has the same GNU hash,
h * 33 + c, since one letter is 1 higher and the next 33 lower, so the hash table still holds.
"""

import re
import sys
from pathlib import Path

OLD = b"gloo"
NEW = b"glpN"  # As in lib/cpu/gloo.hpp.


def main() -> None:
    source, copy = (Path(argument) for argument in sys.argv[1:])
    binary = source.read_bytes()
    if b"_ZN4" + OLD not in binary:
        sys.exit(f"{source} is not Gloo's library")
    binary = binary.replace(b"4" + OLD, b"4" + NEW)  # As it is in a mangled name.
    soname = re.compile(b"lib" + OLD + rb"\.so[.0-9]*")
    copy.write_bytes(soname.sub(lambda old: copy.name.encode().ljust(len(old[0]), b"\0"), binary))


if __name__ == "__main__":
    main()

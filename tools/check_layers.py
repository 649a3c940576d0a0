#!/usr/bin/env python3
"""Checks that includes point down the layers, and that no layer sees more than it should."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. Layers on one level may not include each other.
LEVELS = [
    ["core"],
    ["cuda", "net"],
    ["tensor"],
    ["link", "bootstrap", "observe"],
    ["async"],
    ["sync", "mesh"],
    ["cpu", "backend"],
    ["nccl"],
    ["comm"],
    ["transfer"],
    ["queue", "elastic"],
    ["graph"],
]
LEVEL_OF = {layer: level for level, layers in enumerate(LEVELS) for layer in layers}

# Every public header belongs to a layer.
PUBLIC = {
    "core": "device duration error settings pending version detail/asio_guard detail/completion "
    "detail/associated_eager detail/pending_state detail/initiation",
    "tensor": "batch dlpack dtype options shape strided_view tensor tensor_view "
    "detail/copy_on_write detail/op_args detail/op_kind",
    "sync": "mutex condition barrier keyed_barrier reduce_barrier "
    "detail/barrier_base detail/predicate_wait detail/sync_calls",
    "observe": "observer",
    "backend": "backend barrier_backend",
    "comm": "communicator config connect join_request detail/comm_call detail/join_calls",
    "transfer": "all_to_all_rows allocating broadcast_value bundle channel group_registry intake "
    "keyed manifest object_store recv_any reshard send_recv transfer "
    "detail/buffer_list detail/transfer_calls",
    "queue": "device_queue queue_options detail/queue_calls",
    "elastic": "acceptor",
    "graph": "convene graph plan detail/plan_calls detail/task_function",
}
LAYER_OF_PUBLIC = {f"{name}.hpp": layer for layer in PUBLIC for name in PUBLIC[layer].split()}

# The protocol and the algorithms do no I/O, so that simulations can drive them.
WITHOUT_IO = {"tensor", "mesh", "cpu"}
IO_HEADER = re.compile(
    r"asio|liburing|sys/(socket|epoll|eventfd)|async/|net/|core/(scope|strand|clock)"
)

# These are built on what `comm` offers, and may not name what is beneath it.
ABOVE_COMM = {"transfer", "graph"}
BENEATH_COMM = re.compile(
    r'\b(mesh|link|cpu|backends?|nccl)(::|/\w+\.hpp")|[.>](protocol|links|ctx|dispatcher|in_mesh)\b'
)

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')


def check_include(layer: str, public: bool, quoted: bool, header: str) -> str | None:
    if layer in WITHOUT_IO and IO_HEADER.match(header):
        return f"{layer} does no I/O"
    if quoted and public:
        return "a public header may not include a private one"
    if quoted:
        target = header.split("/")[0] if ".." not in header else None
    elif header.startswith("convene/"):
        target = LAYER_OF_PUBLIC.get(header.removeprefix("convene/"))
    else:
        return None
    if target not in LEVEL_OF:
        return "it is in no layer"
    if target != layer and LEVEL_OF[target] >= LEVEL_OF[layer]:
        return f"{target} is not below {layer}"
    return None


def check_file(path: Path, layer: str | None, public: bool) -> Iterator[str]:
    if layer is None or layer not in LEVEL_OF:
        yield f"{path}: it is in no layer; add it to {Path(__file__).name}"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        match = INCLUDE.match(line)
        if match and (problem := check_include(layer, public, match[1] == '"', match[2])):
            yield f"{path}:{number}: includes {match[2]}, but {problem}"
        if layer in ABOVE_COMM and (name := BENEATH_COMM.search(line)):
            yield f"{path}:{number}: uses {name[0]}, but {layer} may not reach past comm"


def check_tree(root: Path) -> Iterator[str]:
    headers = root / "include" / "convene"
    for path in sorted(headers.rglob("*.hpp")):
        yield from check_file(path, LAYER_OF_PUBLIC.get(path.relative_to(headers).as_posix()), True)
    for path in sorted((root / "lib").rglob("*.[ch]pp")):
        yield from check_file(path, path.relative_to(root / "lib").parts[0], False)


def main() -> int:
    problems = list(check_tree(Path(sys.argv[1] if len(sys.argv) > 1 else ".")))
    print("\n".join(problems) or "Includes point down the layers.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

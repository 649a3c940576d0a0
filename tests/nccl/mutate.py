"""Usage: mutate.py FAULT SOURCE OUTPUT. Copies a file of the backend, with one fault in it."""

import sys
from pathlib import Path

FAULTS = {
    "early_event": ("  if (state == in_progress) return false;\n", ""),
    "no_producer_wait": ("  for (const task_ptr& t : tasks_.current()) order_input(*t);\n", ""),
    "blocking_on_loop": (
        "    result.input =",
        "    device.api.synchronize({});\n    result.input =",
    ),
    "success_after_abort": ("  if (!comm->is_healthy_up_to(mark_.load())) return false;\n", ""),
}

fault, source, output = sys.argv[1:]
right, wrong = FAULTS[fault]
text = Path(source).read_text(encoding="utf-8")
if text.count(right) != 1:
    sys.exit(f"{source} has changed, so that {fault} no longer fits it")
Path(output).write_text(text.replace(right, wrong), encoding="utf-8")

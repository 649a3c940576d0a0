"""Usage: mutate.py SOURCE OUTPUT. Copies a file of the library, with faults that FAULT turns on."""

import sys
from pathlib import Path

# For each file and fault: a piece of the file, and what replaces it. FAULTY says whether the fault
# is on, and SAME stands for the piece.
FAULTS = {
    "backend.cpp": {
        "blocking_on_loop": ("result.input =", "if (FAULTY) { device.api.synchronize({}); } SAME"),
    },
    "communicator.cpp": {
        "early_event": ("if (state == in_progress) return false;", "if (!FAULTY) SAME"),
        "no_warm_up": ("warm_up(*this, plan);", "if (!FAULTY) SAME"),
    },
    "launch_thread.cpp": {
        "no_producer_wait": ("order_input(*t);", "if (!FAULTY) SAME"),
        "launch_beside_destroy": ("hold_ = t.prepared.hold;", "if (!FAULTY) SAME"),
        "launch_during_turn": ("t.as_turn()->has_ended()", "(FAULTY || SAME)"),
    },
    "task.cpp": {
        "success_after_abort": ("comm->is_healthy_up_to(mark_.load())", "(FAULTY || SAME)"),
    },
    "task_queue.cpp": {
        "destroy_beside_kernel": ("queued_.front()->frees_memory()", "!FAULTY && SAME"),
        "early_turn": ("earlier == nullptr ||", "earlier == nullptr ? !FAULTY :"),
        "failed_turn_succeeds": ("t->comm->failure()", "FAULTY && t->as_turn() ? error() : SAME"),
    },
    "turn_calls.cpp": {
        "unlogged_graph": ("log_.add(role::launch, recording);", "if (!FAULTY) SAME"),
    },
    "turn_state.cpp": {
        "no_comparison": ("if (self.compared_.mismatch)", "if (!FAULTY) SAME"),
        "turn_without_event": ("launcher->end(true)", "launcher->end(!FAULTY)"),
    },
}

source, output = map(Path, sys.argv[1:])
text = source.read_text(encoding="utf-8")
for fault, (right, wrong) in FAULTS[source.name].items():
    if text.count(right) != 1:
        sys.exit(f"{source} has changed, so that {fault} no longer fits it")
    is_on = f'(std::getenv("FAULT") == std::string_view("{fault}"))'
    text = text.replace(right, wrong.replace("FAULTY", is_on).replace("SAME", right))
output.write_text(text, encoding="utf-8")

#!/usr/bin/env python3
"""Usage: test_summary.py BUILD

Counts the results of the last `meson test`, and names the tests that came near their timeouts,
since those fail next on a slower machine.
"""

import json
import sys
from pathlib import Path


def main() -> None:
    build = Path(sys.argv[1])
    tests = json.loads((build / "meson-info/intro-tests.json").read_text(encoding="utf-8"))
    timeouts = {tuple(test["cmd"]): test["timeout"] for test in tests}
    with (build / "meson-logs/testlog.json").open(encoding="utf-8") as log:
        results = [json.loads(line) for line in log]
    passed = [result for result in results if result["result"] == "OK"]
    for result in passed:
        seconds, timeout = result["duration"], timeouts[tuple(result["command"])]
        if seconds > timeout / 2:
            print(f"warning: {result['name']} took {seconds:.0f} of its {timeout} s, so split it")
    print(f"{len(passed)} passed, {len(results) - len(passed)} failed")


if __name__ == "__main__":
    main()

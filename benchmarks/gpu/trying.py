"""The process that runs checks. It reads them pickled, and writes a line of JSON for each."""

import json
import pickle
import pkgutil
import sys
import traceback
from typing import Any

from benchmarks.gpu.bench import Bench, Skipped
from benchmarks.gpu.checklist import Check
from stages.errors import one_line
from stages.runtime.process import die_with_parent, quieten_libraries


def attempt(check: Check, bench: Bench) -> dict[str, Any]:
    """What it has noted is kept, also if it then raises."""
    bench.begin(check.model)
    try:
        pkgutil.resolve_name(check.function)(bench)
    except Skipped as reason:
        return {"outcome": "skipped", "why": str(reason)}
    except Exception as error:
        traceback.print_exc()
        bench.problems.append(f"{type(error).__name__}: {one_line(error)}")
        bench.note(traceback=traceback.format_exc().splitlines()[-16:])
    if bench.problems:
        return {"outcome": "failed", "why": "; ".join(bench.problems), **bench.figures}
    return {"outcome": "passed", **bench.figures}


def main() -> None:
    die_with_parent()
    quieten_libraries()
    checks, settings = pickle.load(sys.stdin.buffer)
    bench = Bench(settings)
    with open(int(sys.argv[1]), "w") as answers:
        for check in checks:
            print(json.dumps(attempt(check, bench), default=str), file=answers, flush=True)


if __name__ == "__main__":
    main()

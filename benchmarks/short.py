"""`python -m benchmarks.short FOLDER`: the GPU's targets in a few minutes, most important first.

Each case is saved to FOLDER/benchmark.jsonl once it is measured. The published figures stay.
"""

import json
import sys
import traceback
from pathlib import Path

from benchmarks import markdown, records
from benchmarks.tables import Settings
from tests.devices import using_the_gpu


def main(folder: Path) -> bool:
    """Whether every case could be measured."""
    from benchmarks.suites import bench_gpu

    has_failed = False
    with (folder / "benchmark.jsonl").open("w", encoding="utf-8") as file:
        for table in bench_gpu.SHORT:
            try:
                record = table.measure(Settings(seed=0, cases=0, is_timed=True))
            except Exception:  # such as a rival that runs out of memory
                has_failed = True
                traceback.print_exc()
                continue
            record["origin"] = records.origin(bench_gpu.HARDWARE)
            print(json.dumps(record, ensure_ascii=False), file=file, flush=True)
            print(*markdown.in_full(record), sep="\n", flush=True)
    return not has_failed


if __name__ == "__main__":
    with using_the_gpu():
        sys.exit(not main(Path(sys.argv[1])))

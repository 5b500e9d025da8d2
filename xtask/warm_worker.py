"""The guest's side of the benchmark's `python` row: a table that is slow to build, and lookups."""

import json
import random
import sys
from pathlib import Path

ROWS = 100_000
TABLE = {f"key{row}": {"row": row, "tags": [str(row)] * 3} for row in range(ROWS)}


def answer(seed: int) -> str:
    """Looks up 1,000 rows. Any two seeds have 800 of them in common."""
    rows = random.Random(0).sample(range(ROWS), 800)
    rows += random.Random(seed).sample(range(ROWS), 200)
    found = json.loads(json.dumps([TABLE[f"key{row}"] for row in rows]))
    return f"{len(found)}\n"


if len(sys.argv) > 1:
    print(answer(int(sys.argv[1])), end="")
else:
    while True:
        Path("/answer").write_text(answer(int(Path("/question").read_text())))

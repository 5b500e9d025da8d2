"""Runs untrusted snippets, each in a fresh clone of one prepared sandbox.

Start `ramet serve`, export what it prints, and then:

    python code_sandbox.py [TEMPLATE [INTERPRETER SNIPPET...]]
"""

import shlex
import sys

from e2b import CommandExitException, Sandbox, TimeoutException

SECONDS = 5
SNIPPETS = [
    "awk '{ sum += $1 } END { print sum }' numbers",
    "rm numbers && echo gone",
    "awk '{ sum += $1 } END { print sum }' numbers",
    "echo no such luck >&2; exit 3",
    "sleep 1000",
]


def prepare(template: str) -> str:
    """Slow set-up goes here. It happens once, however many snippets follow."""
    with Sandbox.create(template) as sandbox:
        sandbox.files.write("numbers", "12\n30\n")
        return str(sandbox.create_snapshot().snapshot_id)


def run(snapshot: str, interpreter: str, code: str) -> str:
    with Sandbox.create(snapshot, allow_internet_access=False) as sandbox:
        sandbox.files.write("snippet", code)
        try:
            result = sandbox.commands.run(shlex.join([interpreter, "snippet"]), timeout=SECONDS)
        except CommandExitException as failure:
            return f"failed ({failure.exit_code}): {failure.stderr.strip()}"
        except TimeoutException:
            return "timed out"
        return f"ok: {result.stdout.strip()}"


def main(template: str = "base", interpreter: str = "sh", *snippets: str) -> None:
    snapshot = prepare(template)
    try:
        for code in snippets or SNIPPETS:
            print(run(snapshot, interpreter, code))
    finally:
        Sandbox.delete_snapshot(snapshot)


if __name__ == "__main__":
    main(*sys.argv[1:])

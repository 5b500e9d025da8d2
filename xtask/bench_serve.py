"""Times `ramet serve` through E2B's SDK and through plain HTTP, beside `ramet run`.

    target/python/bin/python xtask/bench_serve.py target/release/ramet

It starts a server of its own, on the home and the host that the `RAMET_*` variables choose.
"""

import argparse
import http.client
import json
import os
import statistics
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol
from urllib.parse import urlsplit

from e2b import Sandbox

MIB = 1 << 20
# Far beyond any run. Only a benchmark that is killed leaves sandboxes for this long.
PATIENCE = 900


class Client(Protocol):
    """One sandbox of `builtin`. Every client runs `/bin/echo hi`, with no shell."""

    def echo(self) -> None: ...
    def write(self, data: bytes) -> None: ...
    def read(self) -> bytes: ...
    def kill(self) -> None: ...


class Sdk:
    def __init__(self) -> None:
        self.sandbox = Sandbox.create("builtin", timeout=PATIENCE, request_timeout=PATIENCE)

    def echo(self) -> None:
        result = self.sandbox.commands.run("hi", shell=["/bin/echo"], timeout=PATIENCE)
        assert result.stdout == "hi\n"

    def write(self, data: bytes) -> None:
        self.sandbox.files.write("file", data)

    def read(self) -> bytes:
        return bytes(self.sandbox.files.read("file", format="bytes"))

    def kill(self) -> None:
        self.sandbox.kill()


class Http:
    def __init__(self) -> None:
        self.connection = http.client.HTTPConnection(urlsplit(os.environ["E2B_API_URL"]).netloc)
        self.key = {"X-API-Key": os.environ["E2B_API_KEY"]}
        body = json.dumps({"templateID": "builtin", "timeout": PATIENCE}).encode()
        made = json.loads(self.ask("POST", "/v2/sandboxes", self.key, body))
        self.id = made["sandboxID"]
        self.inside = {"E2b-Sandbox-Id": self.id, "X-Access-Token": made["envdAccessToken"]}

    def ask(self, method: str, path: str, headers: dict[str, str], body: bytes = b"") -> bytes:
        self.connection.request(method, path, body, headers)
        response = self.connection.getresponse()
        answer = response.read()
        assert response.status < 300, answer
        return answer

    def echo(self) -> None:
        start = json.dumps({"process": {"cmd": "/bin/echo", "args": ["hi"]}, "stdin": False})
        headers = {**self.inside, "Content-Type": "application/connect+json"}
        body = struct.pack(">BI", 0, len(start)) + start.encode()
        assert b'"stdout":"aGkK"' in self.ask("POST", "/process.Process/Start", headers, body)

    def write(self, data: bytes) -> None:
        self.ask("POST", "/files?path=file", self.inside, data)

    def read(self) -> bytes:
        return self.ask("GET", "/files?path=file", self.inside)

    def kill(self) -> None:
        self.ask("DELETE", f"/sandboxes/{self.id}", self.key)


@contextmanager
def server(ramet: str, crowd: int) -> Iterator[None]:
    limits = ["--max-sandboxes", str(crowd + 1), "--max-total-memory", f"{crowd + 1}G"]
    command = [ramet, "serve", "--listen", "127.0.0.1:0", *limits]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            assert process.stdout
            for _ in range(3):
                line = process.stdout.readline()
                assert line, f"{' '.join(command)} failed; run it to see why"
                name, value = line.removeprefix("export ").strip().split("=")
                os.environ[name] = value
            yield
        finally:
            process.terminate()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_results(kind: Callable[[], Client], count: int, command: bool = True) -> float:
    """From nothing to `count` sandboxes that have each answered a command."""
    made: list[Client] = []

    def one(_: int) -> None:
        made.append(client := kind())
        if command:
            client.echo()

    with ThreadPoolExecutor(count) as pool:
        try:
            return seconds(lambda: list(pool.map(one, range(count))))
        finally:
            list(pool.map(lambda client: client.kill(), made))


def runs(ramet: str, count: int) -> float:
    command = [ramet, "run", "builtin", "--", "/bin/echo", "hi"]
    with ThreadPoolExecutor(count) as pool:
        return seconds(lambda: list(pool.map(subprocess.check_output, [command] * count)))


def in_one_sandbox(kind: Callable[[], Client], rounds: int, mib: int) -> list[str]:
    client, data = kind(), os.urandom(mib * MIB)
    try:
        trip = statistics.median(seconds(client.echo) for _ in range(rounds))
        write = statistics.median(seconds(lambda: client.write(data)) for _ in range(3))
        read = statistics.median(seconds(client.read) for _ in range(3))
        assert client.read() == data
    finally:
        client.kill()
    return [f"{trip * 1000:.1f} ms", f"{mib / write:.1f} MiB/s", f"{mib / read:.1f} MiB/s"]


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ramet", help="the binary")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--crowd", type=int, default=64, help="creates at once")
    parser.add_argument("--mib", type=int, default=16, help="the size of the file")
    options = parser.parse_args()
    starts: dict[str, Callable[[int], float]] = {
        "SDK": lambda count: first_results(Sdk, count),
        "plain HTTP": lambda count: first_results(Http, count),
        "plain HTTP, create alone": lambda count: first_results(Http, count, command=False),
        "`ramet run`": lambda count: runs(options.ramet, count),
    }
    with server(options.ramet, options.crowd):
        # They take turns, so that a change in the machine's load falls on all alike.
        rounds = [[start(1) for start in starts.values()] for _ in range(options.rounds)]
        inside = [in_one_sandbox(kind, options.rounds, options.mib) for kind in (Sdk, Http)]
        row("", "create to result", "ratio", "command", "write", "read")
        row(*["---"] * 6)
        for index, name in enumerate(starts):
            alone = statistics.median(times[index] for times in rounds)
            # To `ramet run` in the same round, which is steadier than a ratio of medians.
            ratio = statistics.median(times[index] / times[-1] for times in rounds)
            rest = inside[index] if index < len(inside) else [""] * 3
            row(name, f"{alone * 1000:.0f} ms", f"{ratio:.2f}", *rest)
        print()
        row("", f"{options.crowd} at once")
        row("---", "---")
        for name, start in starts.items():
            row(name, f"{start(options.crowd):.1f} s")


if __name__ == "__main__":
    main()

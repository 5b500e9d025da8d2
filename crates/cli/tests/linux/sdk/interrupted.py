"""`create` asks a server that is about to be killed for sandboxes. `check` uses and kills those
that the next one lists."""

import sys
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox, SandboxQuery
from support import sh

MARK = {"test": "interrupted"}

if sys.argv[1] == "create":
    with ThreadPoolExecutor(6) as pool:
        for _ in range(6):
            pool.submit(Sandbox.create, "warm", timeout=900, metadata=MARK)
else:
    listed = Sandbox.list(SandboxQuery(metadata=MARK)).next_items()
    assert listed
    for info in listed:
        with Sandbox.connect(info.sandbox_id) as sandbox:
            assert sh(sandbox, "cat /state") == "warm"

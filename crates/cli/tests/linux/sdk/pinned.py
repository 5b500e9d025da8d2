"""Each step is run against a server whose template `moving` is removed and replaced meanwhile."""

import sys

from e2b import Sandbox
from support import rewind, sh

step = sys.argv[1]
if step == "create":
    sandbox = Sandbox.create("moving", timeout=900)
    assert sh(sandbox, "cat /state") == "warm"
    print(sandbox.sandbox_id)
elif step == "rewind":
    sandbox = Sandbox.connect(sys.argv[2])
    sh(sandbox, "echo dirty > /state", user="root")
    assert rewind(sandbox)
    assert sh(sandbox, "cat /state") == "warm"
elif step == "kill":
    assert Sandbox.kill(sys.argv[2])

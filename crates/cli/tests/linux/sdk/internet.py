"""Against a server with `--net`. Its name server is the test's, and gives every name the same
public address. The guest only looks that up, and sends nothing there."""

from e2b import SandboxException
from support import Case, sh

ADDRESS = "1.2.3.4"


def resolves(sandbox, name):
    return ADDRESS in sh(sandbox, f"nslookup -type=a {name} 2>&1 || true")


class Internet(Case):
    def test_deny_rules_and_their_exceptions_decide_what_a_name_leads_to(self):
        sandbox = self.create(allow_internet_access=True)
        self.assertTrue(resolves(sandbox, "a.test"))
        for rules, expected in [
            ({"deny_out": ["1.2.3.0/24"]}, [False, False]),
            ({"deny_out": ["1.2.3.0/24"], "allow_out": [ADDRESS]}, [True, True]),
            ({"deny_out": ["0.0.0.0/0"], "allow_out": ["a.test"]}, [True, False]),
        ]:
            sandbox.update_network(rules)
            self.assertEqual([resolves(sandbox, name) for name in ["a.test", "b.test"]], expected)
        with self.assertRaisesRegex(SandboxException, "only public addresses"):
            sandbox.update_network({"allow_internet_access": False, "allow_out": ["127.0.0.1"]})

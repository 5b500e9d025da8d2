"""Against a server that allows two sandboxes, 600 MiB of memory and uploads of 1 MiB."""

import os

from e2b import (
    AuthenticationException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
)
from support import KEY, Shared, http


class Guards(Shared):
    def test_the_api_needs_the_key(self):
        self.assertRaises(AuthenticationException, Sandbox.create, api_key="e2b_" + "0" * 40)
        token = {"X-API-Key": self.sandbox._envd_access_token}
        for path in ["/v2/sandboxes", "/metrics", "/nothing"]:
            self.assertEqual(http.get(path).status_code, 401)
            self.assertEqual(http.get(path, headers=token).status_code, 401)

    def test_a_token_opens_one_sandbox_and_limits_refuse_more(self):
        self.assertRaisesRegex(RateLimitException, "max-total-memory", Sandbox.create, "builtin")
        mine, other = self.sandbox, self.create()
        self.assertRaisesRegex(RateLimitException, "max-sandboxes", Sandbox.create, "warm")
        self.assertRaisesRegex(RateLimitException, "max-sandboxes", mine.fork)

        def read(token):
            headers = {"E2b-Sandbox-Id": mine.sandbox_id, "X-Access-Token": token}
            return http.get("/files?path=/state", headers=headers).status_code

        self.assertEqual(read(mine._envd_access_token), 200)
        for wrong in ["", other._envd_access_token, mine.traffic_access_token]:
            self.assertEqual(read(wrong), 401)
        port = {"Host": mine.get_host(80), "e2b-traffic-access-token": other.traffic_access_token}
        self.assertEqual(http.get("/", headers=port).status_code, 403)

    def test_only_listed_templates_start_and_only_our_sandboxes_are_seen(self):
        snapshot, vm = os.environ["SNAPSHOT"], os.environ["VM"]
        for name in [snapshot, "oci:.", "../snapshots/" + snapshot]:
            self.assertRaisesRegex(SandboxException, "no template", Sandbox.create, name)
        self.assertFalse(Sandbox.delete_snapshot(snapshot))
        self.assertRaisesRegex(SandboxException, "stays", Sandbox.delete_snapshot, "warm")
        self.assertRaisesRegex(
            SandboxException, "another name", self.sandbox.create_snapshot, "warm"
        )
        self.assertFalse(Sandbox.kill(vm))
        self.assertRaises(SandboxNotFoundException, Sandbox.connect, vm)
        listed = [info.sandbox_id for info in Sandbox.list().next_items()]
        self.assertEqual(listed, [self.sandbox.sandbox_id])

    def test_bodies_are_bounded(self):
        with self.assertRaisesRegex(SandboxException, "max-upload"):
            self.sandbox.files.write("big", bytes(2 << 20), gzip=True)
        with self.assertRaisesRegex(SandboxException, "256 KiB"):
            Sandbox.create("warm", metadata={"big": "x" * 300_000})
        body = b" " * ((2 << 20) + 1)
        self.assertEqual(http.post("/sandboxes", content=body, headers=KEY).status_code, 413)
        self.assertEqual(http.post("/sandboxes", content=b"{", headers=KEY).status_code, 400)

    def test_what_is_not_supported_is_refused_by_name(self):
        for options, name in [
            ({"allow_internet_access": True}, "allow_internet_access"),
            ({"network": {"allow_out": ["a.test"]}}, "allowOut"),
            ({"network": {"https_ports": [443]}}, "httpsPorts"),
            ({"volume_mounts": {"/mnt": "volume"}}, "volumeMounts"),
            ({"cpu_count": 7}, "cpuCount"),
        ]:
            self.assertRaisesRegex(SandboxException, name, Sandbox.create, "warm", **options)
        with self.assertRaisesRegex(SandboxException, "dnsServers"):
            self.sandbox.update_network({"dns_servers": []})
        self.assertIn("support GET /volumes", http.get("/volumes", headers=KEY).text)

import base64
import socket

from support import ADDRESS, KEY, Case, eventually, http, sh

# Answers with the request that it got. After an upgrade, it sends back every byte.
SERVER = r"""#!/bin/sh
head=
while read -r line && [ ${#line} -gt 1 ]; do head="$head$line"; done
case "$head" in
*websocket*)
    printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'
    exec cat ;;
*) printf 'HTTP/1.0 200 OK\r\nContent-Length: %s\r\n\r\n%s' ${#head} "$head" ;;
esac
"""


class Ports(Case):
    def serve(self, **network):
        sandbox = self.create(network=network)
        sandbox.files.write("server", SERVER)
        sh(sandbox, "chmod +x server")
        sandbox.commands.run("nc -ll -p 8000 -e ./server", background=True, timeout=0)
        eventually(lambda: ":8000" in sh(sandbox, "netstat -ltn"))
        return sandbox

    def test_a_port_needs_its_token_and_the_guest_never_sees_it(self):
        sandbox = self.serve()
        token = {"e2b-traffic-access-token": sandbox.traffic_access_token}
        by_name = {"Host": sandbox.get_host(8000)}
        by_headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
        for route in [by_name, by_headers]:
            self.assertEqual(http.get("/healthz", headers=route).status_code, 403)
            seen = http.get("/a%20b?c", headers={**route, **token}).text
            self.assertIn("GET /a%20b?c HTTP/1.1", seen)
            self.assertNotIn(sandbox.traffic_access_token, seen)

        secrets = [KEY["X-API-Key"], sandbox.traffic_access_token, sandbox._envd_access_token]
        for secret in [*secrets, self.create()._envd_access_token]:
            basic = base64.b64encode(f"user:{secret}".encode()).decode()
            headers = [
                *{**by_name, **token}.items(),
                ("Authorization", f"Bearer {secret}"),
                ("Authorization", "Bearer theirs"),
                ("Proxy-Authorization", f"Basic {basic}"),
                ("X-API-Key", "theirs"),
                ("X-API-Key", secret),
                ("Cookie", f"a=1; key={secret}; b=2"),
            ]
            seen = http.get(f"/?x=1&key={secret}", headers=headers).text
            self.assertNotIn(secret, seen)
            self.assertNotIn(basic, seen)
            for kept in ["GET /?x=1 HTTP", "Bearer theirs", "x-api-key: theirs", "a=1; b=2"]:
                self.assertIn(kept, seen)

        closed = http.get("/", headers={"Host": sandbox.get_host(9), **token})
        self.assertEqual(closed.status_code, 502)
        self.assertIn("port is not open", closed.text)

    def test_a_public_port_is_open_to_all_and_carries_a_websocket(self):
        sandbox = self.serve(allow_public_traffic=True, mask_request_host="inner:${PORT}")
        host = sandbox.get_host(8000)
        self.assertIn("host: inner:8000", http.get("/", headers={"Host": host}).text)

        with socket.create_connection(ADDRESS, 120) as connection:
            upgrade = "Connection: Upgrade\r\nUpgrade: websocket"
            connection.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\n{upgrade}\r\n\r\n".encode())
            answer = connection.makefile("rb")
            self.assertIn(b" 101 ", answer.readline())
            while answer.readline().strip():
                pass
            frame = b"\x82\x03\x00\xff\n"
            connection.sendall(frame)
            self.assertEqual(answer.read(len(frame)), frame)

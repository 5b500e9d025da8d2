"""Against a server with a short `--client-timeout`. A socket's own limit only ends a hang."""

import json
import socket
import struct
from pathlib import Path

from support import ADDRESS, KEY, Shared, eventually, sh


class Slow(Shared):
    def send(self, data):
        connection = self.enterContext(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(50)
        connection.connect(ADDRESS)
        connection.sendall(data)
        return connection

    def inside(self, request, body=b"", **headers):
        headers["E2b-Sandbox-Id"] = self.sandbox.sandbox_id
        headers["X-Access-Token"] = self.sandbox._envd_access_token
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        return self.send(f"{request} HTTP/1.1\r\n{lines}\r\n".encode() + body)

    def test_a_silent_client_is_dropped(self):
        key = f"X-API-Key: {KEY['X-API-Key']}".encode()
        stream = {"Content_Type": "application/connect+json", "Content_Length": 9}
        form = {"Content_Type": "multipart/form-data; boundary=b", "Content_Length": 9}
        for connection, answer in [
            (self.send(b""), b"^$"),
            (self.send(b"GET /healthz HTTP/1.1\r\nHo"), b"^$|408"),
            (self.send(b"GET /healthz HTTP/1.1\r\n\r\n"), b"ok\n$"),
            (
                self.send(b"POST /sandboxes HTTP/1.1\r\nContent-Length: 9\r\n%s\r\n\r\n{" % key),
                b"(?s) 408 .*--client-timeout",
            ),
            (self.inside("POST /files?path=a", b"a", Content_Length=9), b"--client-timeout"),
            (self.inside("POST /files?path=b", b"-", **form), b"--client-timeout"),
            (self.inside("POST /process.Process/Start", b"\0", **stream), b"--client-timeout"),
        ]:
            self.assertRegex(connection.makefile("rb").read(), answer)

    def test_an_unread_download_is_dropped_and_an_unread_command_waits(self):
        sh(self.sandbox, "truncate -s 1G big")
        process = {"cmd": "/bin/sh", "args": ["-c", "head -c 300000 big; touch written"]}
        start = json.dumps({"process": process}).encode()
        command = self.inside(
            "POST /process.Process/Start",
            struct.pack(">BI", 0, len(start)) + start,
            Content_Type="application/connect+json",
            Content_Length=5 + len(start),
        )
        eventually(lambda: self.sandbox.files.exists("written"))
        download = self.inside("GET /files?path=big")
        servers_end = f":{ADDRESS[1]:04X} 0100007F:{download.getsockname()[1]:04X}"
        self.assertIn(b" 200 ", download.recv(20))
        eventually(lambda: servers_end not in Path("/proc/net/tcp").read_text())
        self.assertIn(b"exit status 0", command.makefile("rb").read())

"""Against a server that allows eight connections."""

import socket

from e2b import RateLimitException, Sandbox
from support import ADDRESS, Case, eventually, sh


def knock():
    """A connection that stays open, and the first line of its answer."""
    connection = socket.create_connection(ADDRESS, 120)
    connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
    return connection, connection.recv(4096).split(b"\r\n")[0]


class Crowd(Case):
    def test_past_the_limit_a_client_is_told_so_until_another_leaves(self):
        held = [knock() for _ in range(9)]
        self.assertEqual([line.split()[1] for _, line in held], [b"200"] * 8 + [b"429"])
        self.assertRaisesRegex(RateLimitException, "max-connections", Sandbox.create, "warm")
        for connection, _ in held:
            connection.close()

        def is_welcome():
            connection, line = knock()
            connection.close()
            return b"200" in line

        eventually(is_welcome)
        sandbox, commands = self.create(), []
        with self.assertRaisesRegex(RateLimitException, "max-connections"):
            for _ in range(9):
                commands.append(sandbox.commands.run("sleep 1000", background=True))
        for command in commands:
            command.disconnect()
        eventually(is_welcome)
        self.assertEqual(sh(sandbox, "echo hi"), "hi")

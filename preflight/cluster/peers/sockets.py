"""Plain TCP between nodes: why an address can't be reached, and which directions are open."""

import contextlib
import socket
import threading

from preflight.facts.peers import Obstacle

GREETING = 2**16  # bytes: several full packets, which a path with a smaller MTU may drop
CONNECT_TIMEOUT = 8.0  # seconds for one connection: four SYNs, or a failed ARP lookup
LEAST_TIMEOUT = 1.2  # with less, one lost SYN would pass for a firewall
EVERYONE = 9  # up to this many nodes, every direction is tried


def obstacle_to(address: str, port: int, token: str = "") -> Obstacle | None:
    """Connect, and return what stands in the way. With a token, the `Listener` that has it must answer."""
    try:
        connection = socket.create_connection((address, port), CONNECT_TIMEOUT)
    except (socket.gaierror, UnicodeError):
        return "unresolvable"
    except ConnectionRefusedError:
        return "refused"
    except OSError as error:
        if error.errno is None:  # our own timeout
            return "filtered"
        return "unreachable"
    try:
        with connection, connection.makefile("rb") as answer:
            if token and answer.read(GREETING) != _greeting(token):
                return "stranger"
    except OSError:
        return "stalled"
    return None


def partners(me: int, nodes: int) -> list[int]:
    """Choose whom a node calls: the first, which is NCCL's root; its neighbours in the ring; a few further off."""
    if nodes <= EVERYONE:
        return [other for other in range(nodes) if other != me]
    steps = (1, -1, 2, -2, nodes // 8, nodes // 4, nodes // 2)
    chosen = {(me + step) % nodes for step in steps}
    chosen.add(0)
    chosen.discard(me)
    return sorted(chosen)


class Listener:
    """Greets every caller with a token, on a random port as NCCL and gloo use."""

    def __init__(self, token: str) -> None:
        dual_stack = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual_stack else socket.AF_INET
        self._socket = socket.create_server(("", 0), family=family, dualstack_ipv6=dual_stack, backlog=socket.SOMAXCONN)
        self.port: int = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, args=(_greeting(token),), daemon=True).start()

    def _accept(self, greeting: bytes) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._socket.accept()
                with contextlib.suppress(OSError), connection:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * GREETING)  # so that none waits
                    connection.settimeout(1)
                    connection.sendall(greeting)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _greeting(token: str) -> bytes:
    return token.encode().ljust(GREETING)

"""Loopback ports that stay ours while a server is down."""

import random
import socket

HOST = "127.0.0.1"
# Below the range from which the kernel gives ports to outgoing connections.
_CANDIDATES = range(20000, 32000)


class Port:
    """A free TCP port. Holding the UDP port of the same number keeps parallel runs off it."""

    def __init__(self):
        for number in random.SystemRandom().sample(_CANDIDATES, 100):
            self._claim = socket.socket(type=socket.SOCK_DGRAM)
            try:
                self._claim.bind((HOST, number))
                socket.create_server((HOST, number)).close()
            except OSError:
                self._claim.close()
            else:
                self.number = number
                return
        raise RuntimeError(f"found no free port on {HOST}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()

    def release(self):
        self._claim.close()

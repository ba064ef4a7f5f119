import socket

from support.servers import Server, find_program
from support.servers.ports import HOST


class Redis(Server):
    def _command(self):
        return [find_program("redis-server", "redis-server"), "--bind", HOST, "--port", self.port]

    def _ping(self):
        socket.create_connection((HOST, self.port)).close()

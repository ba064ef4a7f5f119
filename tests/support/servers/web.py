"""Python's web servers."""

import socket
import sys

from support.processes import Child, environment
from support.servers.ports import HOST


def start_web_server(module, arguments, folder, env, cleanup):
    """Returns its port, which takes requests at once. `arguments` name the socket as {fd}."""
    with socket.create_server((HOST, 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        argv = [sys.executable, "-m", module, *arguments.format(fd=fd).split()]
        argv += ["--log-level", "warning"]
        process = Child(argv, cwd=folder, env=environment(env), pass_fds=[fd])
    cleanup.callback(process.destroy)
    return port

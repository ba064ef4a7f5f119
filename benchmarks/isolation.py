"""Moves the benchmark to a network namespace that has only loopback, where the system allows."""

import os
import shutil
import subprocess
import sys

_INSIDE = "BENCHMARK_IN_NAMESPACE"


def enter_loopback_namespace():
    """Start this program again in a new namespace. Returns whether it now runs in one."""
    if os.environ.get(_INSIDE):
        return True
    if not shutil.which("unshare"):
        return False
    unprivileged = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    with_loopback = ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]
    enter = ["unshare", "--net", *unprivileged, *with_loopback]
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        return False
    os.environ[_INSIDE] = "1"
    return os.execvp("unshare", [*enter, sys.executable, *sys.orig_argv[1:]])

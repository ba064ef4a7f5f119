"""`make test-systemd` builds the image and the package. The tests share one machine, in turn."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support.servers import Postgres, find_program

from .machine import Machine


@pytest.fixture(scope="session")
def installed():
    if "TEST_IMAGE" not in os.environ:
        pytest.skip("run by `make test-systemd`")
    find_program("systemd-nspawn", "systemd-container")
    database = Postgres(fsync="off")
    with tempfile.TemporaryDirectory(prefix="distrib-") as sockets:
        # The container has no network, so the database's socket is mounted into it.
        os.chmod(sockets, 0o777)
        database.settings["unix_socket_directories"] = f"{database.folder},{sockets}"
        machine = Machine(Path(os.environ["TEST_IMAGE"]), database, Path(sockets))
        shutil.copy(os.environ["TEST_DEB"], machine.path("/root/distrib.deb"))
        machine.run("dpkg --install /root/distrib.deb")
        # Their jobs would take apt's lock at a random time.
        machine.run("ln -sf /dev/null /etc/systemd/system/apt-daily.timer")
        machine.run("ln -sf /dev/null /etc/systemd/system/apt-daily-upgrade.timer")
        with database:
            try:
                machine.boot()
                yield machine
            finally:
                machine.power_off()


@pytest.fixture
def machine(installed):
    """With no config, no state and no drop-ins."""
    installed.database.start()
    installed.reset()
    yield installed
    print(installed.run("journalctl --lines=40", check=False).stdout)  # shown on a failure

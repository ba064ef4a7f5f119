"""Builds a .deb that holds distrib and all its libraries, for the Python that runs this."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from importlib.metadata import distributions
from pathlib import Path

PACKAGING = Path(__file__).resolve().parent
PROJECT = PACKAGING.parent
PYTHON = f"python{sysconfig.get_python_version()}"
UNITS = sorted([*PACKAGING.glob("*.service"), *PACKAGING.glob("*.socket")])


def main(target: Path) -> None:
    if Path(sys.executable).resolve() != Path("/usr/bin", PYTHON):
        sys.exit("the package runs on the system's Python: build it with /usr/bin/python3")
    if not shutil.which("pkg-config") or subprocess.call(["pkg-config", "libsystemd"]):
        sys.exit("systemd-python compiles: apt install gcc libsystemd-dev pkg-config python3-dev")
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        version = add_python(root, Path(scratch, "tools"))
        add_files(root)
        add_control(root, version)
        target.parent.mkdir(parents=True, exist_ok=True)
        run("dpkg-deb", "--root-owner-group", "-Zzstd", "-z6", "--build", root, target)
    print(f"Wrote {target}")


def add_python(root: Path, tools: Path) -> str:
    """A virtual environment that works from any path. Returns distrib's version."""
    venv = root / "usr/lib/distrib/packaged"
    libraries = venv / "lib" / PYTHON / "site-packages"
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    extras = ",".join(project["optional-dependencies"].keys() - {"dev"})
    run(sys.executable, "-m", "venv", tools)
    pip = [tools / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    run(*pip, "--use-pep517", "--no-compile", "--target", libraries, f".[{extras}]")
    # These name the folders of this build.
    shutil.rmtree(libraries / "bin")
    next(libraries.glob("distrib_agent-*/direct_url.json")).unlink()
    run(sys.executable, "-m", "compileall", "-q", "-j0", "-s", root, "-p", "/", libraries)
    write(venv / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    (venv / "bin").mkdir()
    (venv / "bin/python").symlink_to(f"/usr/bin/{PYTHON}")
    (installed,) = distributions(name=project["name"], path=[str(libraries)])
    # To dpkg, only a tilde sorts a pre-release before its release.
    return re.sub(r"\.?(a|b|rc|dev)(?=\d)", r"~\1", installed.version)


def add_files(root: Path) -> None:
    write(root / "usr/bin/distrib", template("launcher", COMMAND=""), 0o755)
    write(root / "usr/bin/distrib-broadcast", template("launcher", COMMAND="broadcast "), 0o755)
    write(root / "usr/lib/sysusers.d/distrib.conf", template("sysusers"))
    write(root / "lib/systemd/system-preset/80-distrib.preset", template("preset"))
    for folder, files in {
        "lib/systemd/system": UNITS,
        **{f"lib/systemd/system/{it.name}": it.iterdir() for it in PACKAGING.glob("*.d")},
        "usr/share/distrib": [
            PROJECT / "config/distrib.toml",
            PROJECT / "docs/reference/systemd.md",
        ],
        "usr/share/distrib/drop-ins": PACKAGING.glob("drop-ins/*"),
        "usr/share/distrib/wordpress": PACKAGING.glob("wordpress/*.php"),
        "usr/share/distrib/examples": PROJECT.glob("config/examples/*"),
    }.items():
        for file in files:
            write(root / folder / file.name, file.read_text())
    (root / "etc/distrib/conf.d").mkdir(parents=True)


def add_control(root: Path, version: str) -> None:
    values = {
        "VERSION": version,
        "ARCHITECTURE": run("dpkg", "--print-architecture"),
        "SIZE": run("du", "-sk", root).split()[0],
        "PYTHON": PYTHON,
        "LIBC": platform.libc_ver()[1],
        # A unit that cannot be enabled is a job, and must not be restarted: it may be the upgrade.
        "SERVICES": " ".join(unit.name for unit in UNITS if "[Install]" in unit.read_text()),
    }
    write(root / "DEBIAN/control", template("control", **values))
    for script in ("postinst", "prerm", "postrm"):
        write(root / "DEBIAN" / script, template(script, **values), 0o755)


def template(name: str, **values: str) -> str:
    text = (PACKAGING / "debian" / name).read_text()
    return re.sub(r"@([A-Z]+)@", lambda match: values[match[1]], text)


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def run(*argv: str | Path) -> str:
    done = subprocess.run(argv, cwd=PROJECT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{argv[0]} failed")
    return done.stdout.strip()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

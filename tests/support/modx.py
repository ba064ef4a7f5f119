"""The register tables of a MODX site, and PHP."""

import subprocess

from support.servers import find_program

_ID = "id INT UNSIGNED AUTO_INCREMENT PRIMARY KEY"
_STAMP = "TIMESTAMP NULL ON UPDATE CURRENT_TIMESTAMP"
_TABLES = {
    "queues": f"{_ID}, name VARCHAR(191) NOT NULL UNIQUE, options MEDIUMTEXT",
    "topics": f"""{_ID}, queue INT UNSIGNED NOT NULL, name VARCHAR(191) NOT NULL,
        created DATETIME NOT NULL, updated {_STAMP}, options MEDIUMTEXT,
        INDEX (queue), INDEX (name)""",
    "messages": f"""topic INT UNSIGNED, id VARCHAR(191), created DATETIME NOT NULL,
        valid DATETIME NOT NULL, accessed {_STAMP}, accesses INT UNSIGNED NOT NULL DEFAULT 0,
        expires INT NOT NULL DEFAULT 0, payload MEDIUMTEXT NOT NULL,
        `kill` TINYINT UNSIGNED NOT NULL DEFAULT 0, PRIMARY KEY (topic, id),
        INDEX (created), INDEX (valid), INDEX (accessed), INDEX (accesses), INDEX (expires)""",
}


def create_tables(mariadb, url, prefix="modx_", charset="utf8mb3", engine="InnoDB"):
    """In the database of a mysql:// URL. Returns its modx+mysql:// URL."""
    options = f"ENGINE={engine} COLLATE={charset}_general_ci"
    for name, columns in _TABLES.items():
        mariadb.sql(f"CREATE TABLE `{prefix}register_{name}` ({columns}) {options}", url)
    return f"modx+{url}" + ("" if prefix == "modx_" else f"?prefix={prefix}")


def php(code, *arguments, stdin=b""):
    """What the code prints."""
    argv = [find_program("php", "php-cli"), "-n", "-r", code, "--", *map(str, arguments)]
    done = subprocess.run(argv, input=stdin, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    return done.stdout

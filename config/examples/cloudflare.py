"""Purges a Cloudflare zone. Run it as `[purges] after`: see docs/how-to/cdn.md."""

import json
import os
import re
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

API = os.environ.get("API", "https://api.cloudflare.com/client/v4")
TAGS_PER_REQUEST, PREFIXES_PER_REQUEST = 100, 30
# The free plan allows five requests a minute, so a larger purge takes everything in one.
MOST_REQUESTS, SECONDS_PER_REQUEST = 4, 12
TAG = re.compile(r"[!-+\--~]+")  # printable ASCII, with no space or comma
URL = re.compile(r"(?:https?://([^/?#]*))?([^?#]*)", re.IGNORECASE)
PLAIN_HOST = re.compile(r"([\w.-]+)(:\d+)?", re.ASCII)
WHOLE = {"purge_everything": True}
PLAIN_FOLDERS = re.compile(r"(/[\w.~-]+(?=/|$)){0,30}", re.ASCII)


def prefixes_of(url):
    """A prefix is a host and whole segments of a path. It covers every scheme and query."""
    origin, path = URL.match(url).groups("")
    hosts = os.environ["HOSTS"].split()  # the nodes too purge a URL on every host
    if host := PLAIN_HOST.fullmatch(origin):
        hosts.append(host[1].lower())
    return [it + PLAIN_FOLDERS.match(path)[0] for it in hosts]


def bodies_for(purge):
    prefixes = sorted({prefix for url in purge["urls"] for prefix in prefixes_of(url)})
    bodies = [
        {kind: names[start : start + size]}
        for kind, names, size in (
            ("tags", purge["tags"], TAGS_PER_REQUEST),
            ("prefixes", prefixes, PREFIXES_PER_REQUEST),
        )
        for start in range(0, len(names), size)
    ]
    is_narrow = 0 < len(bodies) <= MOST_REQUESTS and all(map(TAG.fullmatch, purge["tags"]))
    return bodies if is_narrow else [WHOLE]


def send(body):
    """False if Cloudflare takes no such names, as may be so for a host of another zone."""
    token = Path(os.environ["TOKEN_FILE"]).read_text().strip()
    if not TAG.fullmatch(token):  # urlopen's own error would show it
        sys.exit(f"{os.environ['TOKEN_FILE']} must hold only the token")
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    url = f"{API}/zones/{os.environ['ZONE']}/purge_cache"
    for is_last in False, False, True:
        try:
            with urlopen(Request(url, json.dumps(body).encode(), headers)) as response:
                answer = json.load(response)
        except HTTPError as error:
            if error.code == 400 and body != WHOLE:
                return False
            if error.code != 429 or is_last:
                sys.exit(f"Cloudflare answered {error.code}: {error.read(500)!r}")
            time.sleep(int(error.headers.get("Retry-After", SECONDS_PER_REQUEST)))
        else:
            break
    if not answer["success"]:
        sys.exit(f"Cloudflare refused it: {answer['errors']}")
    return True


if not all(map(send, bodies_for(json.load(sys.stdin)))):
    send(WHOLE)

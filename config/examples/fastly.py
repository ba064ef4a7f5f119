"""Purges a Fastly service. Run it as `[purges] after`: see docs/how-to/cdn.md."""

import json
import os
import re
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

API = os.environ.get("API", "https://api.fastly.com")
KEYS_PER_REQUEST = 256
# Fastly allows 100,000 keys and 1,000 whole purges an hour. Purges merge while this waits.
SECONDS_PER_KEY, SECONDS_PER_WHOLE_PURGE = 3600 / 100_000, 3600 / 1000
MOST_KEYS = 1024
TAG = re.compile(r"[!-~]+")
URL = re.compile(r"(?:https?://[^/?#]*)?([^?#]*)", re.IGNORECASE)
# A browser spells such a path in only one way. Fastly cannot purge a prefix.
PLAIN_PATH = re.compile(r"/[\w./~-]{0,1023}", re.ASCII)


def send(action, body):
    token = Path(os.environ["TOKEN_FILE"]).read_text().strip()
    if not TAG.fullmatch(token):  # urlopen's own error would show it
        sys.exit(f"{os.environ['TOKEN_FILE']} must hold only the token")
    headers = {"Fastly-Key": token, "Content-Type": "application/json"}
    url = f"{API}/service/{os.environ['SERVICE']}/{action}"
    try:
        urlopen(Request(url, json.dumps(body).encode(), headers)).close()
    except HTTPError as error:  # also for the rate limit: the agent tries again, ever more slowly
        sys.exit(f"Fastly answered {error.code}: {error.read(500)!r}")


purge = json.load(sys.stdin)
paths = ["*" if "*" in it else URL.match(it)[1] or "/" for it in purge["urls"]]
tags = re.findall("[^, ]+", " ".join(purge["tags"]))  # as the nodes read "a,b"
keys = sorted({*tags, *paths})
is_plain = all(map(TAG.fullmatch, tags)) and all(map(PLAIN_PATH.fullmatch, paths))
if is_plain and 0 < len(keys) <= MOST_KEYS:
    for start in range(0, len(keys), KEYS_PER_REQUEST):
        send("purge", {"surrogate_keys": keys[start : start + KEYS_PER_REQUEST]})
    time.sleep(len(keys) * SECONDS_PER_KEY)
else:
    send("purge_all", {})
    time.sleep(SECONDS_PER_WHOLE_PURGE)

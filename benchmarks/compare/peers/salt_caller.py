"""Salt's Python client, in Salt's venv: a call on each line in, its answers on a line out."""

import json
import sys

from salt.client import LocalClient

with LocalClient(sys.argv[1]) as client:
    for line in sys.stdin:
        print(json.dumps(client.cmd("*", **json.loads(line))), flush=True)

"""The connector's unit."""

import json

from support.waiting import wait_for

UNIT = "distrib-connector"
SOCKET = f"/run/{UNIT}/http.sock"
SETTINGS = f"""
register.url_file = "/etc/credstore/distrib.url"
security.signing_key = "/etc/credstore/distrib.key"
connector.listen = "unix:{SOCKET}"
"""
CLIENT = """
import http.client, socket, sys
client = http.client.HTTPConnection("localhost")
client.sock = socket.socket(socket.AF_UNIX)
client.sock.connect(sys.argv[1])
headers = {"Authorization": "Bearer " + sys.argv[2]}
client.request("POST", "/v1/broadcasts", '{"command": "signed"}', headers)
print(client.getresponse().status)
"""


def test_it_starts_only_with_a_config_and_signs_with_a_key_that_only_root_reads(machine):
    machine.start('[handlers.signed]\nrun = ["true"]\n')
    machine.run(f"systemctl start {UNIT}")
    assert machine.show("ConditionResult", UNIT) == "no"

    made = json.loads(machine.run("distrib token ci --handler signed --json").stdout)
    machine.write("/root/client.py", CLIENT)
    try:
        machine.write("/etc/distrib/connector.toml", SETTINGS + made["config"])
        machine.run("install -m 600 /etc/distrib/signing.key /etc/credstore/distrib.key")
        machine.run(f"systemctl start {UNIT}")
        wait_for(lambda: machine.journal(f"--unit={UNIT} EVENT=ready"))
        assert machine.run(f"python3 /root/client.py {SOCKET} {made['token']}").stdout == "200\n"
    finally:
        machine.run(f"systemctl stop {UNIT}")
        machine.run("rm -f /etc/distrib/connector.toml /etc/credstore/distrib.key")
    assert machine.show("Result", UNIT) == "success"

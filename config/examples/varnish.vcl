# Merge into /etc/varnish/default.vcl, with varnish.toml, and give varnishd a second listener:
#
#     -a distrib=127.0.0.1:6091
#
# The client's address would not do as a guard: behind a TLS proxy on the same machine, every
# visitor comes from 127.0.0.1.
vcl 4.1;

import std;

backend default {
    .host = "127.0.0.1";
    .port = "8000";
}

sub vcl_recv {
    if (req.method == "BAN") {
        if (local.socket != "distrib") {
            return (synth(403));
        }
        # True of every object. It names no req.*, so Varnish can free them in the background.
        if (std.ban("obj.status != 0")) {
            return (synth(204));
        }
        return (synth(500, std.ban_error()));
    }
}

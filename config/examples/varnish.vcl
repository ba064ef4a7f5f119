# For varnish.toml. Put these subroutines above your own in /etc/varnish/default.vcl (Varnish joins
# those of one name), and give varnishd a second listener:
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
    if (req.method == "DISTRIB") {
        if (local.socket != "distrib") {
            return (synth(403, "this is not the listener named distrib"));
        }
        # Without a ban, it is `distrib doctor` that asks.
        if (!req.http.Distrib-Ban || std.ban(req.http.Distrib-Ban)) {
            return (synth(200, "ok"));
        }
        return (synth(500, std.ban_error()));
    }
    set req.http.Distrib-Url = req.url;
}

sub vcl_synth {
    if (req.method == "DISTRIB") {
        set resp.body = "distrib: " + resp.reason;
        return (deliver);
    }
}

# Bans test only what is stored here, so Varnish can apply them in the background.
sub vcl_backend_response {
    # Make tags from other headers here, as in: set beresp.http.Cache-Tag = beresp.http.X-Tags;
    std.collect(beresp.http.Cache-Tag);
    std.collect(beresp.http.Surrogate-Key);
    set beresp.http.Distrib-Tags = beresp.http.Cache-Tag + " " + beresp.http.Surrogate-Key;
    # As the visitor asked for it, and as your VCL has rewritten it.
    set beresp.http.Distrib-Urls = bereq.http.Distrib-Url + " " + bereq.url;
    set beresp.http.Distrib-Marked = "1";
}

sub vcl_deliver {
    unset resp.http.Distrib-Tags;
    unset resp.http.Distrib-Urls;
    unset resp.http.Distrib-Marked;
}

# Only `http` handlers that send PURGE or BAN need this one.
sub vcl_recv {
    if ((req.method == "BAN" || req.method == "PURGE") && local.socket != "distrib") {
        return (synth(403));
    }
    if (req.method == "PURGE") {
        # A ban reaches the page under every host name. `return (purge)` would reach only the
        # request's own, and report success even if that is the wrong one.
        if (std.ban("req.url == " + req.url)) {
            return (synth(204));
        }
        return (synth(500, std.ban_error()));
    }
    if (req.method == "BAN") {
        # True of every object. It names no req.*, so Varnish can free them in the background.
        if (std.ban("obj.status != 0")) {
            return (synth(204));
        }
        return (synth(500, std.ban_error()));
    }
}

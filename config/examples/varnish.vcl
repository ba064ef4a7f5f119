# For varnish.toml, with Varnish 6.6 or later and `vcl 4.0` or `vcl 4.1`. Put all that follows the
# backend above your own subroutines in /etc/varnish/default.vcl (Varnish joins those of one name),
# and give varnishd a second listener:
#
#     -a distrib=127.0.0.1:6091
#
# The client's address would not do as a guard: behind a TLS proxy on the same machine, every
# visitor comes from 127.0.0.1.
vcl 4.1;

backend default {
    .host = "127.0.0.1";
    .port = "8000";
}

import std;

sub vcl_recv {
    # The listener is known by its port, since VCL 4.0 cannot read its name.
    if (std.port(local.ip) == 6091) {
        call distrib_listener;
    }
    if (req.method == "DISTRIB") {
        return (synth(403, "this is not the listener named distrib: the VCL expects port 6091"));
    }
    if (req.restarts == 0) {
        unset req.http.Distrib-Url;
        # Bans search only ordinary URLs, which keeps them cheap: none that is long, has a run of
        # slashes, or has an escaped letter, an escaped digit or a triple escape.
        if (req.url ~ "^/.{0,2047}$" && req.url !~ "(?i)(?:/|%2f){4}|%252[5f]" &&
                req.url !~ "(?i)%(?:25)?(?:3[0-9]|[46][1-9a-f]|[57][0-9a])") {
            set req.http.Distrib-Url = req.url;
        }
    }
}

sub distrib_listener {
    if (req.method == "DISTRIB") {
        # Without a ban, it is `distrib doctor` that asks.
        if (!req.http.Distrib-Ban || std.ban(req.http.Distrib-Ban)) {
            return (synth(202, "ok"));
        }
        return (synth(500, std.ban_error()));
    }
    # Only `http` handlers send PURGE or BAN.
    if (req.method == "PURGE") {
        # A ban reaches the page under every host name. `return (purge)` would reach only the
        # request's own, and report success even if that is the wrong one.
        if (std.ban("req.url == " + req.url) && std.ban("req.url == " + std.querysort(req.url))) {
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

# No rule of yours took it, and the backend may trust all that comes from Varnish.
sub vcl_pipe {
    if (req.method == "PURGE" || req.method == "BAN") {
        return (synth(403));
    }
}

sub vcl_synth {
    if (req.method == "DISTRIB") {
        set resp.body = "distrib: " + resp.reason;
        return (deliver);
    }
}

# An alias is a request whose URL was not recorded, or was rewritten by your VCL. Sorting or
# dropping the whole query does not count, since bans allow for it.
sub vcl_hash {
    unset req.http.Distrib-Alias;
    if (!req.http.Distrib-Url || (req.url != req.http.Distrib-Url &&
            req.url != regsub(req.http.Distrib-Url, "\?.*", "") &&
            req.url != std.querysort(req.http.Distrib-Url))) {
        set req.http.Distrib-Alias = "1";
    } else {
        set req.http.Distrib-Url = req.url;
    }
}

# An object is not served if a purge of the request's URL would miss it. That happens only if your
# VCL replaces Vary, or hashes two URLs alike.
sub vcl_hit {
    if ((req.method == "GET" || req.method == "HEAD") && obj.http.Distrib-Urls ~ "^/") {
        if (req.http.Distrib-Alias ||
                regsub(obj.http.Distrib-Urls, "[? ].*", "") != regsub(req.url, "\?.*", "")) {
            return (pass);
        }
        if (req.url ~ "\?" && obj.http.Distrib-Urls ~ "^[^ ?]*\?" &&
                std.querysort(regsub(obj.http.Distrib-Urls, " .*", "")) != std.querysort(req.url)) {
            return (pass);
        }
    }
}

# Bans test only what is stored here, so Varnish can apply them in the background.
sub vcl_backend_response {
    # Make tags from other headers here, as in: set beresp.http.Cache-Tag = beresp.http.X-Tags;
    if (!bereq.uncacheable) {
        call distrib_record;
    }
}

# It comes with Varnish, and is the only way to learn that a header was lost for lack of room.
import vtc;

# An object that does not get the mark goes with any purge.
sub distrib_record {
    if (beresp.was_304) {
        set bereq.http.Distrib-Old-Tags = beresp.http.Distrib-Tags;
    }
    unset beresp.http.Distrib-Marked;
    unset beresp.http.Distrib-Tags;
    unset beresp.http.Distrib-Urls;
    # Each step copies the tags. With less room, that could take what your own VCL needs.
    if (vtc.workspace_free(backend) > 40000) {
        call distrib_join_tag_lines;
    }
    if (vtc.workspace_free(backend) > 40000) {
        set beresp.http.Distrib-Tags = "," + beresp.http.Cache-Tag
            + "," + beresp.http.Cache-Tags
            + "," + beresp.http.Surrogate-Key
            + "," + beresp.http.X-Cache-Tags
            + "," + beresp.http.X-Drupal-Cache-Tags
            + "," + beresp.http.Purge-Cache-Tags
            + "," + beresp.http.X-Magento-Tags
            + "," + beresp.http.xkey;
        call distrib_record_urls;
        # A 304 may leave out tags that your VCL has removed from the stored headers.
        if (!vtc.workspace_overflowed(backend) &&
                (!beresp.was_304 || beresp.http.Distrib-Tags == bereq.http.Distrib-Old-Tags)) {
            set beresp.http.Distrib-Marked = "2";
        }
    }
    unset bereq.http.Distrib-Old-Tags;
}

sub distrib_join_tag_lines {
    std.collect(beresp.http.Cache-Tag, ",");
    std.collect(beresp.http.Cache-Tags, " ");
    std.collect(beresp.http.Surrogate-Key, " ");
    std.collect(beresp.http.X-Cache-Tags, ",");
    std.collect(beresp.http.X-Drupal-Cache-Tags, " ");
    std.collect(beresp.http.Purge-Cache-Tags, " ");
    std.collect(beresp.http.X-Magento-Tags, ",");
    std.collect(beresp.http.xkey, " ");
}

sub distrib_record_urls {
    if (bereq.http.Distrib-Alias || !bereq.http.Distrib-Url || bereq.url ~ "^.{2049}") {
        # Any number of paths may lead here, so it goes with a purge of any URL.
        set beresp.http.Distrib-Urls = "*";
    } else {
        # As it was looked up, and as the backend got it.
        set beresp.http.Distrib-Urls = bereq.http.Distrib-Url + " " + bereq.url;
        # A purge of an alias would miss this object, so it must not be served to one.
        std.collect(beresp.http.Vary);
        if (!beresp.http.Vary) {
            set beresp.http.Vary = "Distrib-Alias";
        } else if (beresp.http.Vary !~ "\*|Distrib-Alias") {
            set beresp.http.Vary = beresp.http.Vary + ", Distrib-Alias";
        }
    }
}

sub vcl_deliver {
    unset resp.http.Distrib-Tags;
    unset resp.http.Distrib-Urls;
    unset resp.http.Distrib-Marked;
    if (resp.http.Vary == "Distrib-Alias") {
        unset resp.http.Vary;
    } else if (resp.http.Vary ~ "Distrib-Alias") {
        set resp.http.Vary = regsub(resp.http.Vary, "^Distrib-Alias, *|, *Distrib-Alias", "");
    }
}

<?php
// For /usr/local/share/distrib/, with opcache.conf. Keep it out of the site's document root.

// A reset stays pending until older requests end, and new requests bypass the cache meanwhile.
// A second reset then returns false, though nothing stale can be served.
if (opcache_reset() || (opcache_get_status(false)['restart_pending'] ?? false)) {
    http_response_code(204);
} else {
    http_response_code(500);
    echo "OPcache is off, or opcache.restrict_api excludes this script\n";
}

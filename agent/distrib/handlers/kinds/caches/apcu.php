<?php
// PHP-FPM runs this for distrib's `apcu` kind. It reports whether APCu is on, and empties it if asked.

// A visitor cannot set this parameter, should a web server ever serve the file.
$verb = $_SERVER['DISTRIB_APCU'] ?? exit;
$needed = ['apcu_enabled', 'apcu_store', 'apcu_clear_cache', 'apcu_exists'];
$missing = array_diff($needed, array_filter($needed, 'function_exists'));

$problem = null;
if (!extension_loaded('apcu')) {
    $problem = 'APCu is not loaded: install it (Debian: php-apcu), or remove this step';
} elseif ($missing) {
    $problem = 'disable_functions forbids emptying APCu: allow ' . implode(', ', $missing);
} elseif (!apcu_enabled()) {
    $problem = 'APCu is off: set apc.enabled, or remove this step';
} elseif ($verb === 'clear') {
    // The site refills the cache at once, so the proof is that an entry of our own has gone.
    $witness = uniqid('distrib-', true);
    $is_stored = apcu_store($witness, true, 60);
    apcu_clear_cache();
    if (!$is_stored || apcu_exists($witness)) {
        $problem = 'APCu did not confirm that it was emptied: reload FPM';
    }
}

echo "\ndistrib:", json_encode(['problem' => $problem]), "\n";

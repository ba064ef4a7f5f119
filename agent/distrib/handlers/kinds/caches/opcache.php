<?php
// PHP-FPM runs this for distrib's `opcache` kind. It reports OPcache's state, then resets if asked.

// A visitor cannot set this parameter, should a web server ever serve the file.
$verb = $_SERVER['DISTRIB_OPCACHE'] ?? exit;
$status = function_exists('opcache_get_status') ? @opcache_get_status(false) : false;
$statistics = $status['opcache_statistics'] ?? null;
$removed = 0;

// A file that cannot be read may be another pool's script.
$is_compiled = function (string $path): bool {
    return substr($path, -4) === '.bin' && is_file($path)
        && in_array(@file_get_contents($path, false, null, 0, 8), ["OPCACHE\0", false], true);
};

// Whether the compiled scripts under a folder are gone, or without a reset, whether they could be.
$sweep = function ($folder, $wanted) use (&$sweep, &$removed, $is_compiled, $verb): bool {
    $names = @scandir($folder);
    $is_swept = $names !== false;
    foreach (preg_grep($wanted, array_diff($names ?: [], ['.', '..'])) as $name) {
        $path = "$folder/$name";
        if (is_dir($path) && !is_link($path)) {
            $is_swept = $sweep($path, '//') && $is_swept;
        } elseif (!$is_compiled($path)) {
            continue;
        } elseif ($verb === 'reset' && @unlink($path)) {
            $removed++;
        } elseif ($verb === 'reset' ? file_exists($path) : !is_writable($folder)) {
            $is_swept = false;
        }
    }
    return $is_swept;
};

$problem = null;
$keeps_files = false;
if (!extension_loaded('Zend OPcache') || !ini_get('opcache.enable')) {
    $problem = 'OPcache is off: set opcache.enable, or remove this step';
} elseif (!$status || !function_exists('opcache_reset')) {
    $problem = 'opcache.restrict_api or disable_functions forbids the reset: allow ' . __FILE__;
} else {
    // The files go first, or the memory would refill from them. The folder may be shared, as /tmp
    // is: OPcache writes only below a subfolder that is named by a hash of PHP's build.
    $files = ini_get('opcache.file_cache');
    $keeps_files = $files && !$sweep($files, '/^[0-9a-f]{32}$/');
    if ($verb === 'reset') {
        opcache_reset();
    }
}

echo "\ndistrib:", json_encode([
    'problem' => $problem,
    'started' => $statistics['start_time'] ?? 0,
    'restarts' => ($statistics['manual_restarts'] ?? 0) + ($statistics['oom_restarts'] ?? 0)
        + ($statistics['hash_restarts'] ?? 0),
    'pending' => !empty($status['restart_pending']) || !empty($status['restart_in_progress']),
    'preloads' => (bool) ini_get('opcache.preload'),
    'keeps_files' => $keeps_files,
    'files_only' => !empty($status['file_cache_only']),
    'removed_files' => $removed,
    'kills_after' => (int) ini_get('opcache.force_restart_timeout'),
]), "\n";

<?php
// For modx.toml. The package has it in /usr/share/distrib/examples.
// Keep it out of the site's document root.
// Usage: php modx-refresh.php FOLDER, where FOLDER holds the site's config.core.php.

function distrib_fail(string $reason): void
{
    fwrite(STDERR, "$reason\n");
    exit(1);
}

$distribConfig = ($argv[1] ?? '') . '/config.core.php';
if (!isset($argv[1]) || !is_readable($distribConfig)) {
    distrib_fail("cannot read $distribConfig: give the site's folder as the only argument");
}

// On a fatal error MODX prints a page and exits with 0, which would pass for a cleared cache.
$distribDone = false;
register_shutdown_function(function () use (&$distribDone) {
    if (!$distribDone) {
        distrib_fail('the cache was not refreshed');
    }
});

require $distribConfig;
if (is_file(MODX_CORE_PATH . 'vendor/autoload.php')) {
    require MODX_CORE_PATH . 'vendor/autoload.php';
    $modx = new \MODX\Revolution\modX();
} else {
    require MODX_CORE_PATH . 'model/modx/modx.class.php';
    $modx = new modX();
}
$modx->initialize('mgr');
if (!$modx->connect()) {
    distrib_fail("the site's database cannot be reached");
}

// Each part of the cache may have a handler of its own, such as cache_resource_handler.
foreach ($modx->config as $setting => $handler) {
    if (preg_match('/^cache_(\w+_)?handler$/', $setting) && preg_match('/apc|wincache/i', $handler)) {
        distrib_fail("$setting is $handler, in the web server's memory, which no command reaches");
    }
}

$modx->getCacheManager()->refresh();

// refresh() reports false both for a part that was empty and for one that it could not delete.
$cache = rtrim($modx->getCachePath(), '/');
$folders = [$cache];
while ($folder = array_pop($folders)) {
    if (in_array($folder, ["$cache/logs", "$cache/registry"], true)) {
        continue;
    }
    if (!is_writable($folder)) {
        distrib_fail("cannot write to $folder: give it to the site's user, and set user and writes");
    }
    array_push($folders, ...(glob("$folder/*", GLOB_ONLYDIR) ?: []));
}
$distribDone = true;

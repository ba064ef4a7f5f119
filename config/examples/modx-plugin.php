<?php
// A MODX plugin that asks distrib's relay to clear every node's cache. Paste it into a new plugin
// and tick the events below.

$events = [
    'OnSiteRefresh',  // Clear Cache
    'OnDocFormSave',
    'OnDocPublished',
    'OnDocUnPublished',
    'OnResourceDelete',
    'OnResourceUndelete',
    'OnResourceDuplicate',
    'OnResourceSort',
];
$registerName = 'remotes';  // modx.register
$topic = '/distrib/commands/distrib/';  // its last part is modx.name

// Any other event may be one that each node's refresh fires, such as OnCacheUpdate, and would loop.
if (!in_array($modx->event->name, $events, true)) {
    return;
}

$class = 'MODX\Revolution\Registry\modDbRegister';
if (class_exists($class)) {
    $register = new $class($modx, $registerName);
} else {
    $registry = $modx->getService('registry', 'registry.modRegistry');
    $register = $registry->getRegister($registerName, 'registry.modDbRegister');
}

// It does not look for the relay's registration, and sets no ttl: a send waits for a relay that
// is down. Its own key keeps it apart from other sends of the same second.
$register->connect();
$register->subscribe($topic);
$sent = $register->send($topic, ['site-' . bin2hex(random_bytes(8)) => 'clearCache']);
$register->unsubscribe($topic);
if (!$sent) {
    $modx->log($modx::LOG_LEVEL_ERROR, 'distrib: the other nodes were not told to clear their caches');
}

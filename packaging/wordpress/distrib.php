<?php
/**
 * Plugin Name: distrib
 * Description: Names what each page shows in Cache-Tag, and purges those tags on every node.
 * Requires at least: 6.1
 * Requires PHP: 7.4
 *
 * For wp-content/mu-plugins. It has no settings. A page's tags say what it has read:
 *   wp         every page has this
 *   post:X     anything of X, which is a post's id, a post type or "all"
 *   link:X     anything but its text
 *   list:X     only which posts of that type exist
 *   user:X, comments, table:NAME, transient:HASH
 *   wp:any     not known, so every change purges it
 */

namespace Distrib;

defined('ABSPATH') || exit;

/** The columns of a post that no link to it shows. */
const TEXT = 'post_content|post_excerpt|post_modified|comment_count|comment_status|ping_status|to_ping|pinged';
/** Options and meta keys that WordPress keeps for itself or for the dashboard. */
const UNSHOWN = '/^(_(site_)?transient_|_edit_l|_wp_trash_meta_|_oembed_time_|closedpostboxes_|metaboxhidden_'
    . '|meta-box-order_|screen_layout_|auto_(core_)?update)|^(cron|user_count|session_tokens|recovery_keys'
    . '|recently_(edited|activated)|https_detection_errors|can_compress_scripts|dismissed_wp_pointers'
    . '|_application_passwords|_pingme|_encloseme)$'
    . '|(\.lock|user-settings(-time)?|persisted_preferences|columnshidden|quick_press_last_post_id)$/';
/** The hooks below tell what these functions change. Any other write to WordPress's tables purges all. */
const KNOWN_WRITERS = '/^(wp_(insert|delete)_(post|comment)|wp_set_comment_status|wp_update_comment_count_now'
    . '|wp_(set|remove)_object_terms|_update_post_term_count|wp_insert_user|wp_set_password'
    . '|(add|update|delete)_(option|metadata(_by_mid)?)|delete_expired_transients|create_lock)$/';

/** The tables that a statement names, each with its name in WordPress, or '' if it is a plugin's. */
function tables_in(string $sql): array
{
    $prefix = preg_quote($GLOBALS['wpdb']->base_prefix, '/');
    $own = "/^$prefix(?:\d+_)?(posts|comments|users|(?:post|comment|user|term|site|blog)meta|terms"
        . '|term_taxonomy|term_relationships|options|links|blogs|site)$/';
    $bare = preg_replace('/\'(?:[^\'\\\\]++|\\\\.)*+\'/s', '', $sql) ?? $sql;
    preg_match_all("/\b(?|(?:FROM|JOIN|INTO|UPDATE|TABLE)\s+`?(\w{1,64})|($prefix\w{1,64}))/i", $bare, $found);
    $tables = [];
    foreach ($found[1] as $table) {
        $tables[$table] = preg_match($own, $table, $name) ? $name[1] : '';
    }
    return $tables;
}

/** Templates, menus, styles and patterns, which any page may use. */
function is_design(string $type): bool
{
    return (bool) preg_match('/^(wp_|nav_menu_item$|custom_css$)/', $type);
}

/** What this request has read. */
final class Page
{
    private static array $tags = ['wp' => true];
    public static string $detail = 'post';

    public static function shows(string $tag): void
    {
        self::$tags[$tag] = true;
    }

    public static function queries(string $sql): void
    {
        // Rows that are read by id pass through the object cache, which notes them.
        $by_id = '/^SELECT (\S+|\w+, meta_key, meta_value) FROM \w+ WHERE '
            . '((ID|comment_ID) = |(ID|comment_ID|post_id|user_id|comment_id) IN \()[\d,\' ]+\)?'
            . '( LIMIT 1| ORDER BY \w+ ASC)?$/';
        $tables = tables_in($sql);
        foreach ($tables as $table => $name) {
            if (!$name) {
                self::shows("table:$table");
            } elseif (preg_match($by_id, $sql)) {
                return;
            } elseif ($name === 'users' || $name === 'usermeta') {
                self::shows('user:all');
            } elseif ($name === 'comments' || $name === 'commentmeta') {
                $is_of_one = preg_match('/\bcomment_post_ID = \'?(\d+)/', $sql, $post) && !stripos($sql, 'JOIN');
                self::shows($is_of_one ? "post:$post[1]" : 'comments');
            } elseif ($name === 'posts' || $name === 'postmeta') {
                self::queries_posts($sql, in_array('comments', $tables));
            }
        }
    }

    private static function queries_posts(string $sql, bool $is_for_comments): void
    {
        // WP_Query, known by its 1=1, puts whole rows into the object cache. Other code may not.
        $takes_rows = preg_match('/[\s.]\*\s*(,|FROM)/i', $sql) && !strpos($sql, 'WHERE 1=1');
        if (preg_match('/' . TEXT . '/i', $sql)) {
            $detail = 'post';
        } elseif ($takes_rows || preg_match('/postmeta|post_title/i', $sql)) {
            $detail = self::$detail;
        } elseif ($is_for_comments) {
            return;
        }
        preg_match_all('/post_type (?:= |IN \()((?:\'[\w-]+\',? ?)+)/', $sql, $lists);
        preg_match_all('/[\w-]+/', implode(' ', $lists[1]), $types);
        foreach ($types[0] ?: ['all'] as $type) {
            // Finding any page by its path also looks for an attachment, which never takes a slug in use.
            $is_by_path = $type === 'attachment' && strpos($sql, 'SELECT ID, post_name, post_parent,') !== false;
            is_design($type) || $is_by_path || self::shows(($detail ?? 'list') . ":$type");
        }
    }

    /** Replaces wp:any, unless some of the page has to leave before all of it is known. */
    public static function finish(string $output, int $phase): string
    {
        if ($phase & PHP_OUTPUT_HANDLER_FINAL && did_action('shutdown') && !headers_sent()) {
            $others = preg_filter('/^Cache-Tag: *(?!wp,wp:any$)(?=\S)/i', '', headers_list());
            $tags = implode(',', array_keys(self::$tags));
            // By default nginx has 4 KB for all headers, the cache key and its own record. Varnish has more.
            $size = strlen($tags . implode('  ', headers_list()) . ($_SERVER['REQUEST_URI'] ?? ''));
            $is_exact = $size <= 3000 && $GLOBALS['wp_object_cache'] instanceof NotingCache;
            header('Cache-Tag: ' . implode(',', [$is_exact ? $tags : 'wp,wp:any', ...$others]));
        }
        return $output;
    }
}

/** What this request has changed. */
final class Changes
{
    private static array $tags = [];

    public static function purge(string ...$tags): void
    {
        self::$tags += array_fill_keys($tags, true);
    }

    public static function on(string $hooks, callable $note): void
    {
        foreach (explode(' ', $hooks) as $hook) {
            add_action($hook, function (...$arguments) use ($note) {
                try {
                    $note(...$arguments);
                } catch (\Throwable $unexpected) {
                    self::purge('wp');
                }
                // A request's purges wait for its end, but a script may run for hours.
                (PHP_SAPI === 'cli' || wp_doing_cron()) && self::send();
            }, PHP_INT_MIN, 4);
        }
    }

    public static function writes(string $sql): void
    {
        $calls = debug_backtrace(DEBUG_BACKTRACE_IGNORE_ARGS, 12);
        $of_wpdb = array_filter($calls, fn ($call) => is_a($call['class'] ?? '', 'wpdb', true));
        $is_known = preg_match(KNOWN_WRITERS, $calls[array_key_last($of_wpdb) + 1]['function'] ?? '');
        foreach ($is_known ? [] : tables_in($sql) as $table => $name) {
            $table === 'distrib_purges' || self::purge($name ? 'wp' : "table:$table");
        }
    }

    public static function is_hidden(\WP_Post $post): bool
    {
        return in_array($post->post_status, ['auto-draft', 'draft', 'pending', 'future', 'private', 'trash']);
    }

    /** $extent is "text", "link", or "list" if the post has come, gone or moved. */
    public static function post(?\WP_Post $post, string $extent): void
    {
        if (!$post || in_array($post->post_type, ['revision', 'customize_changeset'])) {
            return;
        }
        $type = $post->post_type;
        $details = ['text' => ['post'], 'link' => ['post', 'link'], 'list' => ['post', 'link', 'list']][$extent];
        foreach ($details as $detail) {
            self::purge("$detail:$post->ID", ...(self::is_hidden($post) ? [] : ["$detail:$type", "$detail:all"]));
        }
        // Archives, counts and links all over the site tell which posts of such a type exist.
        $is_listed = !post_type_exists($type) || get_object_taxonomies($type) || $post->comment_count
            || ($type !== 'attachment' && is_post_type_viewable($type));
        if (!self::is_hidden($post) && (is_design($type) || ($extent === 'list' && $is_listed))) {
            self::purge('wp');
        }
    }

    public static function comment(?\WP_Comment $comment, bool $was_shown = false): void
    {
        if ($comment && ($was_shown || $comment->comment_approved === '1')) {
            self::purge('comments');
            self::post(get_post($comment->comment_post_ID), 'text');
        }
    }

    public static function send(): void
    {
        global $wpdb;
        [$tags, self::$tags] = [self::$tags, []];
        if (!$tags) {
            return;
        }
        $tags = isset($tags['wp']) || count($tags) > 1000 ? ['wp'] : ['wp:any', ...array_keys($tags)];
        $callers_state = [$wpdb->insert_id, $wpdb->last_error, $wpdb->suppress_errors()];
        try {
            $rows = implode(',', array_fill(0, count($tags), '(%s)'));
            $wpdb->query($wpdb->prepare("INSERT INTO distrib_purges (tag) VALUES $rows", $tags));
            $error = $wpdb->last_error;
        } catch (\Throwable $thrown) {
            $error = $thrown->getMessage();
        }
        [$wpdb->insert_id, $wpdb->last_error, $wpdb->suppress_errors] = $callers_state;
        $error && error_log("distrib: cached pages were not purged: $error");
    }
}

function transient_tag(string $option): string
{
    return 'transient:' . hash('crc32b', $option);
}

$distrib_is_page = PHP_SAPI !== 'cli' && in_array($_SERVER['REQUEST_METHOD'] ?? '', ['GET', 'HEAD'])
    && !is_admin() && !wp_doing_cron() && !headers_sent();

add_filter('query', function ($sql) use ($distrib_is_page) {
    if (!preg_match('~^(?:[\s(]|/\*.*?\*/)*(SELECT|WITH|SHOW|DESC|EXPLAIN|SET|CREATE)~is', (string) $sql, $verb)) {
        Changes::writes((string) $sql);
    } elseif ($distrib_is_page && in_array(strtoupper($verb[1]), ['SELECT', 'WITH'])) {
        Page::queries($sql);
    }
    return $sql;
}, PHP_INT_MAX);

// WordPress has no hook for reading a post, a comment or a user, but each read goes through its object cache.
if ($distrib_is_page && !wp_using_ext_object_cache() && get_class($GLOBALS['wp_object_cache']) === 'WP_Object_Cache') {
    final class NotingCache extends \WP_Object_Cache
    {
        public function __construct(\WP_Object_Cache $old)
        {
            parent::__construct();
            $this->__set('cache', $old->__get('cache'));
            $this->global_groups = $old->__get('global_groups');
        }

        public function get($key, $group = 'default', $force = false, &$found = null)
        {
            $value = parent::get($key, $group, $force, $found);
            $this->note($key, $group, $value);
            return $value;
        }

        public function add($key, $data, $group = 'default', $expire = 0)
        {
            $this->note($key, $group, $data);
            return parent::add($key, $data, $group, $expire);
        }

        private function note($id, $group, $value): void
        {
            if ($value === false || !is_numeric($id)) {
                return;
            } elseif ($group === 'users' || $group === 'user_meta') {
                Page::shows('user:' . (int) $id);
            } elseif ($group === 'comment') {
                Page::shows(Page::$detail === 'post' ? 'post:' . (int) ($value->comment_post_ID ?? 0) : 'comments');
            } elseif ($group === 'posts' || $group === 'post_meta') {
                $post = $group === 'posts' ? $value : parent::get($id, 'posts');
                is_design($post->post_type ?? '') || Page::shows(Page::$detail . ':' . (int) $id);
            }
        }
    }
    $GLOBALS['wp_object_cache'] = new NotingCache($GLOBALS['wp_object_cache']);
}

if ($distrib_is_page) {
    header('Cache-Tag: wp,wp:any');
    ob_start([Page::class, 'finish'], 4 << 20);
    add_filter('pre_option', function ($value, $name) {
        preg_match('/^_transient_(?!timeout_)/', $name) && Page::shows(transient_tag($name));
        return $value;
    }, 10, 2);
    add_filter('posts_pre_query', function ($posts, $query) {
        $query->get('cache_results') || Page::shows('post:all');
        return $posts;
    }, 10, 2);
    // These blocks are on every page, and would tie it to the text of the posts that they list.
    add_filter('register_block_type_args', function ($args, $name) {
        $lists = '~^core/(latest-posts|latest-comments|page-list|navigation-link)$~';
        if (preg_match($lists, $name) && $render = $args['render_callback'] ?? null) {
            $args['render_callback'] = function ($attributes, ...$rest) use ($render) {
                $outer = Page::$detail;
                Page::$detail = empty($attributes['displayPostContent']) ? 'link' : 'post';
                try {
                    return $render($attributes, ...$rest);
                } finally {
                    Page::$detail = $outer;
                }
            };
        }
        return $args;
    }, PHP_INT_MIN, 2);
}

Changes::on('post_updated attachment_updated', function ($id, $new, $old) {
    $columns = preg_grep('/^(filter|' . TEXT . ')/', array_keys(get_class_vars('WP_Post')), PREG_GREP_INVERT);
    $changed = array_filter($columns, fn ($column) => $new->$column !== $old->$column);
    $extent = array_diff($changed, ['post_title']) ? 'list' : ($changed ? 'link' : 'text');
    Changes::post($old, $extent);
    Changes::post($new, $extent);
});
Changes::on('transition_post_status', fn ($new, $old, $post) => $new === $old || Changes::post($post, 'list'));
Changes::on('add_attachment', fn ($id) => Changes::post(get_post($id), 'list'));
Changes::on('deleted_post', fn ($id, $post) => Changes::post($post, 'list'));
Changes::on('added_term_relationship deleted_term_relationships', function ($id, $terms, $taxonomy) {
    $post = get_post($id);
    $is_of_post = $post && is_object_in_taxonomy($post->post_type, $taxonomy);
    $is_of_post ? Changes::post($post, 'list') : Changes::purge('wp');
});
Changes::on('saved_term delete_term', fn () => Changes::purge('wp'));
Changes::on('wp_insert_comment', fn ($id, $comment) => Changes::comment($comment));
Changes::on('transition_comment_status', fn ($new, $old, $comment) => Changes::comment($comment, $old === 'approved'));
Changes::on('wp_update_comment_count', fn ($id, $new, $old) => $new === $old || Changes::post(get_post($id), 'text'));
Changes::on('clean_user_cache', fn ($id) => Changes::purge("user:$id", 'user:all'));
foreach ([
    'post' => fn ($id) => Changes::post(get_post($id), 'link'),
    'comment' => fn ($id) => Changes::comment(get_comment($id)),
    'term' => fn () => Changes::purge('wp'),
    'user' => fn ($id) => Changes::purge("user:$id", 'user:all'),
    'blog' => fn () => Changes::purge('wp'),
] as $distrib_kind => $distrib_note) {
    Changes::on(
        "added_{$distrib_kind}_meta updated_{$distrib_kind}_meta deleted_{$distrib_kind}_meta",
        // Without an id, the key was deleted from all objects.
        fn ($row, $id, $key) => preg_match(UNSHOWN, $key) || ($id ? $distrib_note($id) : Changes::purge('wp'))
    );
}
Changes::on('added_option updated_option deleted_option', fn ($name) => preg_match(UNSHOWN, $name) || Changes::purge('wp'));
// A transient that merely expires and is computed again is no change.
Changes::on('updated_option', fn ($name) => preg_match('/^_transient_(?!timeout_|doing_cron)/', $name) && Changes::purge(transient_tag($name)));
Changes::on('deleted_transient', fn ($name) => $name === 'doing_cron' || Changes::purge(transient_tag("_transient_$name")));
Changes::on('upgrader_process_complete', fn () => Changes::purge('wp'));

// WordPress 6.1 would go on serving the old styles from these for a minute.
add_action('save_post_wp_global_styles', function () {
    delete_transient('global_styles_' . get_stylesheet());
    delete_transient('global_styles_svg_filters_' . get_stylesheet());
});
// A nonce lasts for at least half of this, and must outlast a page that is cached for a day.
add_filter('nonce_life', fn ($life) => is_user_logged_in() ? $life : max($life, 3 * DAY_IN_SECONDS));

// First, since another callback may exit; and last, since it may change something.
add_action('shutdown', [Changes::class, 'send'], PHP_INT_MIN);
register_shutdown_function('register_shutdown_function', [Changes::class, 'send']);

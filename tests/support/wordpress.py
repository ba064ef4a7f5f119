"""Debian's WordPress on two nodes, each with nginx, PHP-FPM and an agent, from config/examples."""

import json
import shutil
import socket
import subprocess
import tomllib
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPMessage
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from support.cluster import Cluster
from support.configs import EXAMPLES
from support.nodes import catch_up
from support.servers import PASSWORD, Server, database_of, find_php, find_program, unavailable
from support.servers.ports import HOST

WORDPRESS = Path("/usr/share/wordpress")
PLUGIN = EXAMPLES.parents[1] / "packaging/wordpress/distrib.php"
CLASSIC_THEME, BLOCK_THEME = "twentytwentyone", "twentytwentythree"

CONFIG = """<?php
define('DB_NAME', '{name}'); define('DB_USER', '{name}'); define('DB_PASSWORD', '{password}');
define('DB_HOST', '{host}:{port}'); define('DB_CHARSET', 'utf8mb4');
define('WP_HOME', 'http://blog.example'); define('WP_SITEURL', WP_HOME);
define('WP_DEFAULT_THEME', '{theme}');
define('WP_HTTP_BLOCK_EXTERNAL', true); define('AUTOMATIC_UPDATER_DISABLED', true);
define('DISABLE_WP_CRON', true); define('WP_CRON_LOCK_TIMEOUT', 0);
$table_prefix = 'wp_';
require_once ABSPATH . 'wp-settings.php';
"""
# WP_HTTP_BLOCK_EXTERNAL lets through requests for the site's own name.
OFFLINE = """<?php
add_filter('pre_http_request', fn () => new WP_Error('offline', 'offline'));
add_filter('pre_wp_mail', '__return_true');
add_filter('notify_post_author', '__return_false');
add_filter('notify_moderator', '__return_false');
add_filter('comment_flood_filter', '__return_false', 99);
remove_action('init', 'wp_schedule_update_checks');
remove_action('do_pings', 'do_all_pings');
foreach (['core', 'plugins', 'themes'] as $it) remove_action('admin_init', "_maybe_update_$it");
"""
INSTALL = """
require ABSPATH . 'wp-admin/includes/upgrade.php';
wp_install('A blog', 'admin', 'admin@blog.example', true, '', 'secret');
update_option('permalink_structure', '/%postname%/');
update_option('default_pingback_flag', 0);
update_option('ping_sites', '');
"""


class Response(NamedTuple):
    status: int
    headers: HTTPMessage
    text: str

    @property
    def is_hit(self):
        return self.headers["X-Cache"] == "HIT"


class Fpm(Server):
    def _command(self):
        versions = sorted(Path("/usr/sbin").glob("php-fpm*"))
        program = find_program(versions[-1].name if versions else "php-fpm", "php-fpm")
        config = self.folder / "fpm.conf"
        config.write_text(
            f"error_log = {self.log}.fpm\n[www]\nlisten = {HOST}:{self.port}\n"
            "pm = static\npm.max_children = 1\n"
            f"php_admin_value[error_log] = {self.folder}/php.log\n"
            "php_admin_value[opcache.file_update_protection] = 0\n"
        )
        return [program, "--nodaemonize", "--fpm-config", config]

    def _ping(self):
        socket.create_connection((HOST, self.port)).close()


class WebNode(Server):
    """nginx with wordpress.conf, in which only paths and ports are changed."""

    def __init__(self, root, fpm):
        super().__init__()
        self.root, self.fpm = root, fpm

    def example(self, name):
        text = (EXAMPLES / name).read_text()
        for old, new in {
            "listen 80;": f"listen {HOST}:{self.port};",
            "unix:/run/php/php-fpm.sock": f"{HOST}:{self.fpm.port}",
            "/var/cache/nginx": self.folder,
            "/usr/share/wordpress": self.root,
            "/var/lib/wordpress": self.root,
            "fastcgi_params": "/etc/nginx/fastcgi_params",
        }.items():
            text = text.replace(old, str(new))
        return text

    def _command(self):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temp = " ".join(f"{kind}_temp_path {kind}-temp;" for kind in kinds)
        config = self.folder / "nginx.conf"
        config.write_text(
            "daemon off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {temp}\n{self.example('wordpress.conf')} }}"
        )
        program = find_program("nginx", "nginx-light")
        return [program, "-p", self.folder, "-c", config, "-e", "stderr"]

    _ping = Fpm._ping

    def request(self, path, method="GET", body=None, headers=()):
        with closing(HTTPConnection(HOST, self.port, timeout=120)) as connection:
            connection.request(method, path, body, {"Host": "blog.example", **dict(headers)})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())

    def post(self, path, form, headers=()):
        kind = {"Content-Type": "application/x-www-form-urlencoded"}
        return self.request(path, "POST", urlencode(form), kind | dict(headers))


class Blog:
    """Changes are made on the first node, as the site's administrator."""

    def __init__(self, root, nodes, cluster):
        self.root, self.nodes, self.cluster = root, nodes, cluster
        self.plugin = root / "wp-content/mu-plugins/distrib.php"
        self._scripts = 0
        self._admin = {}
        self.php(INSTALL, before="define('WP_INSTALLING', true);")
        self.php("flush_rewrite_rules();")
        login = nodes[0].post("/wp-login.php", {"log": "admin", "pwd": "secret"})
        cookies = (it.partition(";")[0] for it in login.headers.get_all("Set-Cookie"))
        self._admin["Cookie"] = "; ".join(cookies)
        self._rest_nonce = self.nonce("wp_rest")

    def script(self, code, before=""):
        """A new file that runs `code` in WordPress, and its path on the site."""
        self._scripts += 1
        name = f"script-{self._scripts}.php"
        (self.root / name).write_text(f"<?php {before} require __DIR__ . '/wp-load.php'; {code}")
        return f"/{name}"

    def php(self, code, before=""):
        response = self.nodes[0].post(self.script(code, before), {}, self._admin)
        assert response.status == 200, self.php_log()
        return response.text

    def php_cli(self, code):
        return subprocess.Popen(
            [find_php(), f"{self.root}{self.script(code)}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def nonce(self, action):
        return self.php(f"echo wp_create_nonce('{action}');")

    def rest(self, route, method="POST", **fields):
        headers = {"X-WP-Nonce": self._rest_nonce, "Content-Type": "application/json"}
        path, body = f"/wp-json/wp/v2/{route}", None if method == "GET" else json.dumps(fields)
        response = self.nodes[0].request(path, method, body, self._admin | headers)
        assert response.status in (200, 201), response.text
        return json.loads(response.text)

    def dashboard(self, page, nonce_for, **form):
        form["_wpnonce"] = self.nonce(nonce_for)
        response = self.nodes[0].post(f"/wp-admin/{page}", form, self._admin)
        assert response.status == 302, response.text

    def edit(self, post, **form):
        """Submit the classic editor's form. The block editor uses the REST API."""
        form |= {"comment_status": "open", "ping_status": "open"}
        self.dashboard("post.php", f"update-post_{post}", action="editpost", post_ID=post, **form)

    def uncached(self, path):
        return self.nodes[0].request(path, headers={"Cookie": "comment_author_=1"})

    def settle(self):
        """Wait until both nodes have applied all that WordPress has purged."""
        # Cron answers before it works. Each node's only PHP worker answers this after that.
        for node in self.nodes:
            assert node.request("/idle.php").status == 200
        report = self.cluster.fleet.purge(tags=["nothing"]).wait(30)
        assert report.ok and len(report.results) == len(self.nodes), report

    def php_log(self):
        logs = (node.fpm.folder / "php.log" for node in self.nodes)
        return "".join(it.read_text() for it in logs if it.exists())


def _copy_wordpress(root):
    """Its entry points find wp-config.php by their real path, so they cannot be links."""
    for theme in CLASSIC_THEME, BLOCK_THEME:
        if not (WORDPRESS / "wp-content/themes" / theme).exists():
            unavailable(f"{theme} is not installed (Debian: apt install wordpress-theme-{theme})")
    rest = shutil.ignore_patterns("wp-includes", "wp-content", "css", "js", "images", ".htaccess")
    shutil.copytree(WORDPRESS, root, ignore=rest)
    (root / "wp-includes").symlink_to(WORDPRESS / "wp-includes")
    (plugins := root / "wp-content/mu-plugins").mkdir(parents=True)
    (root / "wp-content/themes").symlink_to(WORDPRESS / "wp-content/themes")
    shutil.copy(PLUGIN, plugins)
    (plugins / "offline.php").write_text(OFFLINE)
    (root / "idle.php").touch()


@contextmanager
def running_blog(database, instance=None, **step):
    """`instance` is added to the agents' settings, and `step` to their nginx step."""
    find_php(mysqli="php-mysql")
    if not WORDPRESS.exists():
        unavailable("WordPress is not installed (Debian: apt install wordpress)")
    with ExitStack() as stack:
        stack.callback(database.drop_database, url := database.create_database())
        pools = [stack.enter_context(Fpm()) for _ in range(2)]
        _copy_wordpress(root := pools[0].folder / "wordpress")
        login = {"name": database_of(url), "password": PASSWORD, "port": database.port}
        (root / "wp-config.php").write_text(CONFIG.format(host=HOST, theme=CLASSIC_THEME, **login))
        nodes = [stack.enter_context(WebNode(root, it)) for it in pools]
        cluster = stack.enter_context(Cluster(pools[0].folder / "cluster", url))
        for number, node in enumerate(nodes, 1):
            handlers = tomllib.loads(node.example("wordpress.toml"))["handlers"]
            # These servers do not run as www-data.
            handlers["clearCache"] |= {"user": None, "config": node.folder / "nginx.conf", **step}
            agent = cluster.node(f"web-{number}", handlers, start=False, instance=instance or {})
            agent.start(wait=False)
        blog = Blog(root, nodes, cluster)
        for agent in cluster.members:
            agent.wait_until_ready()
            catch_up(agent)
        yield blog

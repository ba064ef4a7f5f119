"""The must-use plugin, on a real WordPress behind nginx on two nodes."""

import re
from contextlib import contextmanager
from uuid import uuid4

import pytest

from support.wordpress import BLOCK_THEME, CLASSIC_THEME


class Visitors:
    """Keeps pages in the nodes' caches, and compares them with what WordPress says now."""

    def __init__(self, blog, on_both, on_one=()):
        self.blog = blog
        self.places = dict.fromkeys(on_both, blog.nodes)
        self.places |= {path: [blog.nodes[number % 2]] for number, path in enumerate(on_one)}
        self.pages, self.kept = {}, set()
        # WordPress stores a few options when it first shows a theme.
        blog.uncached("/")
        self.look("the start")

    def look(self, change):
        self.blog.settle()
        self.kept.clear()
        for path, nodes in self.places.items():
            served = [node.request(path) for node in nodes]
            misses = [it for it in served if not it.is_hit]
            truth = misses[0] if misses else self.blog.uncached(path)
            assert not truth.is_hit and truth.status in (200, 301, 404), path
            self.pages[path] = content(truth)
            for response in served:
                assert content(response) == content(truth), f"{path} is stale after {change}"
            if not misses:
                self.kept.add(path)
        # A page that the visits themselves had purged could not be stale after the next change.
        self.blog.settle()
        for path, nodes in self.places.items():
            if self.pages[path][0] == 200:
                assert all(node.request(path).is_hit for node in nodes), f"{path} is not cached"

    @contextmanager
    def after(self, change, keeps=(), is_visible=True):
        before = dict(self.pages)
        yield
        self.look(change)
        assert (self.pages != before) == is_visible, change
        assert set(keeps) <= self.kept, f"{change} purged too much"


def content(response):
    return response.status, response.headers["Location"], response.text


def publish(blog, slug, kind="posts", **fields):
    fields = {"title": slug.title(), "content": f"All about {slug}", "status": "publish"} | fields
    return blog.rest(kind, slug=slug, **fields)["id"]


def test_no_change_leaves_a_stale_page(blog):
    blog.rest("settings", posts_per_page=3)
    fruit = blog.rest("categories", name="Fruit")["id"]
    ripe = blog.rest("tags", name="Ripe")["id"]
    apple, _, _, date = (
        publish(blog, slug, date=f"2020-0{month}-01T12:00:00", categories=[fruit], tags=[ripe])
        for month, slug in enumerate(["apple", "banana", "cherry", "date"], 1)
    )
    about = publish(blog, "about", "pages")
    publish(blog, "team", "pages", parent=about)
    menu = blog.rest("menus", name="Main", locations=["primary"])["id"]
    link = {"menus": menu, "type": "post_type", "status": "publish"}
    blog.rest("menu-items", object="page", object_id=about, **link)
    pages = ["/banana/", "/date/", "/about/team/", "/page/2/", "/?s=juicy", f"/?p={apple}"]
    archives = ["/category/fruit/", "/tag/ripe/page/2/", "/2020/01/", "/author/admin/"]
    feeds = ["/feed/", "/comments/feed/", "/apple/feed/", "/wp-sitemap-posts-post-1.xml"]
    api = [f"/wp-json/wp/v2/posts/{apple}", "/wp-json/wp/v2/media"]
    visitors = Visitors(blog, ["/", "/apple/"], pages + archives + feeds + api)
    after, others = visitors.after, ["/date/", "/about/team/"]

    with after("an edit in the editor", keeps=others):
        blog.edit(apple, content="A juicy one")
    with after("an edit through the API", keeps=others):
        blog.rest(f"posts/{apple}", content="A dry one")
    with after("a new title"):
        blog.edit(date, post_title="Medjool")
    with after("a draft, a scheduled post and a held comment", visitors.places, is_visible=False):
        draft = publish(blog, "elder", status="draft")
        later = publish(blog, "fig", status="future", date="2099-01-01T00:00:00")
        reader = {"author": "Ann", "email": "ann@blog.example", "comment": "Tasty"}
        posted = blog.nodes[1].post("/wp-comments-post.php", {"comment_post_ID": apple, **reader})
        comment = re.search(r"unapproved=(\d+)", posted.headers["Location"])[1]
    with after("publishing"):
        blog.edit(draft, post_status="publish")
    # Its time comes, with no purge.
    blog.php(f"""
        mysqli_query($wpdb->dbh, "UPDATE wp_posts SET post_date = '2021-01-01',
            post_date_gmt = '2021-01-01' WHERE ID = {later}");
        _set_cron_array([]);
        wp_schedule_single_event(1, 'publish_future_post', [{later}]);""")
    with after("publishing by cron"):
        blog.nodes[1].request("/wp-cron.php")
    with after("approving a comment"):
        blog.rest(f"comments/{comment}", status="approved")
    with after("editing a comment"):
        blog.rest(f"comments/{comment}", content="Sour")
    with after("deleting a comment"):
        blog.rest(f"comments/{comment}", "DELETE", force=True)
    with after("renaming a term"):
        blog.rest(f"categories/{fruit}", name="Fruits")
    with after("removing a post's tag"):
        blog.rest(f"posts/{apple}", tags=[])
    with after("an upload", keeps=["/apple/"]):
        image = blog.php("""echo wp_insert_attachment(
            ['post_title' => 'Photo', 'post_mime_type' => 'image/png'], 'photo.png');""")
    with after("a featured image"):
        blog.php(f"update_post_meta({apple}, '_thumbnail_id', {image});")
    with after("a menu item"):
        blog.rest("menu-items", object="post", object_id=date, **link)
    with after("a widget"):
        text = {"raw": {"content": "<p>Open daily</p>"}}
        blog.rest("widgets", id_base="block", sidebar="sidebar-1", instance=text)
    with after("an option"):
        blog.rest("settings", title="An orchard")
    with after("an author's name"):
        blog.rest("users/1", name="The gardener")
    with after("a plugin's own SQL"):
        blog.php("""$wpdb->query("UPDATE wp_posts SET post_content = 'juicy'
            WHERE post_name = 'banana'");""")
    with after("trashing"):
        blog.dashboard("post.php", f"trash-post_{draft}", action="trash", post_ID=draft)
    with after("the theme"):
        blog.php(f"switch_theme('{BLOCK_THEME}');")
        blog.uncached("/")
        blog.uncached("/")

    after = Visitors(blog, ["/apple/"], ["/", "/date/", "/about/team/", "/feed/"]).after
    with after("an edit under a block theme", keeps=others):
        blog.rest(f"posts/{apple}", content="A red one")
    with after("a comment", keeps=others):
        blog.rest("comments", post=apple, content="Crisp")
    with after("a page's title"):
        blog.rest(f"pages/{about}", title="Who we are")
    with after("a template part"):
        blog.rest(f"template-parts/{BLOCK_THEME}//footer", content="<p>The end</p>")
    styles = blog.php("echo WP_Theme_JSON_Resolver::get_user_global_styles_post_id();")
    with after("a new slug"):
        blog.edit(apple, post_name="pippin")
    with after("the site's styles"):
        blog.rest(f"global-styles/{styles}", styles={"color": {"background": "#123456"}})
    with after("deleting"):
        blog.rest(f"posts/{date}", "DELETE", force=True)
    blog.php(f"switch_theme('{CLASSIC_THEME}');")
    assert "distrib.php" not in blog.php_log()


@contextmanager
def with_plugin(blog, code):
    # It loads after distrib.php, under a name that OPcache has not seen.
    path = blog.plugin.with_name(f"other-{uuid4()}.php")
    path.write_text(f"<?php {code}")
    try:
        yield
    finally:
        path.unlink()


def test_the_comparison_notices_a_missing_hook(blog):
    post = publish(blog, "grape")
    visitors = Visitors(blog, ["/grape/"])
    with (
        with_plugin(blog, "remove_all_actions('post_updated', PHP_INT_MIN);"),
        pytest.raises(AssertionError, match="/grape/ is stale"),
        visitors.after("an edit"),
    ):
        blog.edit(post, content="Seedless")


def test_a_page_follows_a_plugins_table_and_transient(blog):
    blog.php("""
        $wpdb->query('CREATE TABLE wp_shop_posts SELECT 1 AS price');
        set_transient('weather', 'sun', 600);""")
    page = blog.script("""echo $wpdb->get_var('SELECT price FROM wp_shop_posts'),
        get_transient('weather');""")
    after = Visitors(blog, [page, "/robots.txt"]).after
    for code in (
        "$wpdb->query('UPDATE wp_shop_posts SET price = 2');",
        "set_transient('weather', 'rain', 600);",
        "delete_transient('weather');",
    ):
        with after(code, keeps=["/robots.txt"]):
            blog.php(code)


def test_a_script_purges_before_it_ends(blog):
    post = publish(blog, "kiwi")
    visitors = Visitors(blog, ["/kiwi/"])
    code = f"echo wp_update_post(['ID' => {post}, 'post_content' => 'Green']), PHP_EOL;"
    with blog.php_cli(f"{code} fgets(STDIN);") as script, visitors.after("a script's edit"):
        assert script.stdout.readline() == f"{post}\n"


@pytest.mark.parametrize(
    "code",
    [
        "foreach (range(1000, 2000) as $id) wp_cache_add($id, [], 'post_meta');",
        "echo 'early'; wp_ob_end_flush_all(); flush();",
        "wp_cache_init();",
    ],
    ids=["too many tags", "sent early", "another object cache"],
)
def test_a_page_that_cannot_be_described_goes_with_any_change(blog, code):
    page = blog.script(code)
    assert blog.nodes[0].request(page).headers.get_all("Cache-Tag") == ["wp,wp:any"]
    assert blog.nodes[0].request(page).is_hit
    publish(blog, "lime", status="draft")
    blog.settle()
    assert not blog.nodes[0].request(page).is_hit


def test_the_longest_header_fits_nginx_and_keeps_other_tags(blog):
    page = blog.script("""header('Cache-Tag: shop');
        foreach (range(1001, 1000 + $_GET['n']) as $id) wp_cache_add($id, [], 'post_meta');""")
    responses = [blog.nodes[0].request(f"{page}?n={count}") for count in range(270, 310, 4)]
    assert {it.status for it in responses} == {200}
    first, *_, last = (it.headers["Cache-Tag"] for it in responses)
    assert first.endswith(",post:1270,shop") and last == "wp,wp:any,shop"


def test_a_page_costs_no_query(blog):
    def queries():
        # A first visit may fill transients.
        return [int(blog.uncached("/hello-world/").text.split()[-1]) for _ in range(2)][-1]

    with with_plugin(blog, "register_shutdown_function(fn () => print ' ' . get_num_queries());"):
        counted = queries()
        aside = blog.plugin.rename(blog.root / "aside")
        try:
            assert counted == queries() > 0
        finally:
            aside.rename(blog.plugin)


def test_a_save_succeeds_without_the_table(blog):
    elsewhere = "add_filter('query', fn ($sql) => str_replace('distrib_purges', 'gone', $sql));"
    with with_plugin(blog, f"{elsewhere} $GLOBALS['wpdb']->show_errors();"):
        post = publish(blog, "mango")
    assert blog.rest(f"posts/{post}", "GET")["status"] == "publish"
    assert re.search("distrib: cached pages were not purged: .*gone' doesn't exist", blog.php_log())


def test_nginx_keeps_private_and_empty_answers_from_visitors(blog):
    post, node = publish(blog, "olive", status="private"), blog.nodes[0]
    blog.settle()
    assert blog.rest(f"posts/{post}", "GET")["slug"] == "olive"
    assert node.request(f"/wp-json/wp/v2/posts/{post}").status == 401
    assert node.request("/hello-world/", "HEAD").status == 200
    assert "Hello world!" in node.request("/hello-world/").text

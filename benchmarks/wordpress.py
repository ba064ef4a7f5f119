"""How soon two nodes serve an edited WordPress post, and how many cached pages the edit leaves."""

import argparse
import os
import platform
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from support.servers import mysql_server
from support.wordpress import BLOCK_THEME, CLASSIC_THEME, running_blog

CATEGORIES = 10
POSTS = """
wp_defer_term_counting(true);
$topics = array_map(fn ($n) => wp_insert_term("topic-$n", 'category')['term_id'], range(0, {last}));
foreach (range(1, {count}) as $n) echo wp_insert_post([
    'post_title' => "post-$n", 'post_content' => "Text $n", 'post_status' => 'publish',
    'post_author' => 1, 'post_category' => [$topics[$n % count($topics)]],
    'post_date' => gmdate('Y-m-d H:i:s', 1600000000 + $n * 86400),
]), ' ';
wp_defer_term_counting(false);
"""


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wordpress", description=__doc__)
    parser.add_argument("--posts", type=int, default=1000, help="at least 100")
    parser.add_argument("--saves", type=int, default=20, help="timed, for each theme")
    themes = [CLASSIC_THEME, BLOCK_THEME]
    parser.add_argument("--themes", nargs="+", choices=themes, default=themes)
    return parser.parse_args()


def paths(posts):
    yield from ("/", "/feed/")
    yield from (f"/post-{number}/" for number in range(1, posts + 1))
    yield from (f"/page/{number}/" for number in range(2, posts // 10 + 1))
    for topic in range(CATEGORIES):
        yield f"/category/topic-{topic}/"
        for number in range(2, posts // CATEGORIES // 10 + 1):
            yield f"/category/topic-{topic}/page/{number}/"


def hits(blog, pages):
    """Each node is asked for half of the pages, and has them cached afterwards."""

    def visit(node, share):
        responses = [node.request(path) for path in share]
        assert {it.status for it in responses} == {200}
        return sum(it.is_hit for it in responses)

    with ThreadPoolExecutor() as pool:
        return sum(pool.map(visit, blog.nodes, [pages[::2], pages[1::2]]))


def time_save(blog, post, path):
    """Milliseconds until both nodes serve the new text: from the request, and from its answer."""
    for node in blog.nodes:
        while not node.request(path).is_hit:
            pass
    text = f"Edited {time.time_ns()}"

    def await_text(node):
        while text not in node.request(path).text:
            assert time.perf_counter() < began + 30, f"{path} stayed stale"
            time.sleep(0.005)

    began = time.perf_counter()
    blog.rest(f"posts/{post}", content=text)
    saved = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        list(pool.map(await_text, blog.nodes))
    served = time.perf_counter()
    return (served - began) * 1000, (served - saved) * 1000


def measure(blog, posts, saves):
    pages, middle = list(paths(len(posts))), len(posts) // 2
    hits(blog, pages[:2])  # WordPress stores a few options when it first shows a theme
    blog.settle()
    hits(blog, pages)
    for name, post, field in (
        ("the text of a post", posts[middle], "content"),
        ("its title", posts[middle], "title"),
        ("the text of the newest post", posts[-1], "content"),
    ):
        blog.rest(f"posts/{post}", **{field: f"Edited {time.time_ns()}"})
        blog.settle()
        left = hits(blog, pages)
        print(f"  editing {name} leaves {left:,} of {len(pages):,} pages: {left / len(pages):.1%}")
    times = []
    for number in range(saves):
        # An idle agent polls less often, and the saves must not keep step with it.
        time.sleep(0.5 + number * 0.037 % 0.1)
        times.append(time_save(blog, posts[number], f"/post-{number + 1}/"))
    for name, column in zip(("request", "answer"), zip(*times, strict=True), strict=True):
        figures = f"median {statistics.median(column):.0f} ms, slowest {max(column):.0f} ms"
        print(f"  from a save's {name} until both nodes serve it: {figures}")
    print(f"  load {os.getloadavg()[0]:.1f}", flush=True)


def main():
    options = parse_options()
    print(f"{os.cpu_count()} {platform.machine()} cores, {options.posts:,} posts")
    defaults = {"poll": None, "heartbeat": None}
    # A purge's repeat removes the same pages again, and would spoil the next count.
    with mysql_server() as database, running_blog(database, defaults, again_after=0) as blog:
        code = POSTS.format(last=CATEGORIES - 1, count=options.posts)
        posts = blog.php(f"set_time_limit(0); {code}").split()
        for theme in options.themes:
            print(theme)
            blog.php(f"switch_theme('{theme}');")
            measure(blog, posts, options.saves)


if __name__ == "__main__":
    main()

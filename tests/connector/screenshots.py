"""Photographs `distrib demo --web`: the README's picture, or every page into a folder."""

import argparse
import signal
import subprocess
from itertools import product
from pathlib import Path

from connector.browser import DESKTOP, PHONE, chromium
from support.cluster import DISTRIB


def tour(page, address):
    """Yields a name for each page that it has opened."""
    root = address.partition("/sign-in")[0]
    page.goto(f"{root}/sign-in")
    yield "sign-in"
    page.goto("about:blank")
    page.goto(address)
    page.wait_for_url(f"{root}/")
    yield "fleet"
    page.get_by_role("link", name="deploy version=v2.4.1 failed").first.click()
    page.wait_for_url("**/activity/*")
    yield "broadcast"
    page.get_by_text("Retry…").click()
    yield "retry"
    for path in "activity", "nodes/worker-2", "queues", "schedules", "retained", "purge", "missing":
        page.goto(f"{root}/{path}")
        yield path.partition("/")[0]
    page.goto(f"{root}/queues/images")
    yield "queue"
    page.goto(f"{root}/?q=nothing")
    yield "empty"
    page.goto(f"{root}/send?command=deploy&arg.version=v2.4.2&where=role%3Dweb&canary=1&batch=2")
    page.get_by_role("button", name="Preview the targets").click()
    page.wait_for_selector("#confirm")
    yield "send"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--all", type=Path, metavar="FOLDER", help="light and dark, wide and narrow"
    )
    folder = parser.parse_args().all
    looks = product(("light", "dark"), (DESKTOP, PHONE))
    command = [*DISTRIB, "demo", "--web"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo,
        chromium() as browser,
    ):
        try:
            address = demo.stdout.readline().strip()
            for scheme, size in looks:
                page = browser.new_page(color_scheme=scheme, viewport=size)
                for name in tour(page, address):
                    if folder:
                        path = folder / f"{size['width']}-{scheme}-{name}.png"
                        page.screenshot(path=path, full_page=True)
                    elif name == "fleet":
                        page.screenshot(path="docs/page.png")
                        return
        finally:
            demo.send_signal(signal.SIGTERM)


if __name__ == "__main__":
    main()

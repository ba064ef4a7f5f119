"""Visitors of the dashboard: the system's Chromium, and a quicker one that runs no script."""

import re
import socket
from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

from support.servers import Server, find_program
from support.servers.ports import HOST

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}


@contextmanager
def chromium():
    expect.set_options(timeout=30_000)
    program = find_program("chromium", "chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        yield browser


def sign_in(page, connector, token="ci", prefix=""):
    page.goto(f"http://{connector.address}{prefix}")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_text(f"Signed in as {token}")).to_be_visible()
    return f"http://{connector.address}{prefix}"


def hurry(page):
    """For a test that mostly waits for the next refresh."""
    page.add_init_script(
        "{ const later = setTimeout; setTimeout = (call, ms) => later(call, Math.min(ms, 250)) }"
    )


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


class Nginx(Server):
    """Serves a connector under a prefix, which it strips."""

    def __init__(self, prefix, connector):
        self._program = find_program("nginx", "nginx-light")
        super().__init__()
        self.root = f"http://{HOST}:{self.port}{prefix}"
        self._location = f"location {prefix}/ {{ proxy_pass http://{connector.address}/; }}"

    def _command(self):
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        folders = "".join(f"{it}_temp_path {it};" for it in kinds)
        server = f"server {{ listen {HOST}:{self.port}; {self._location} }}"
        (config := self.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {}"
            f"http {{ access_log off; {folders} {server} }}"
        )
        return [self._program, "-p", self.folder, "-c", config, "-e", "stderr"]

    def _ping(self):
        socket.create_connection((HOST, self.port)).close()


class Session:
    """A browser's requests, made by hand."""

    def __init__(self, connector, token):
        self.connector = connector
        answer = connector.ask(None, "/sign-in", f"token={token}")
        self.cookie = answer.headers["Set-Cookie"].partition(";")[0]
        self.csrf = re.search(r'name="csrf" value="(\w+)"', self.ask("/").data)[1]

    def ask(self, path, form=None, **headers):
        return self.connector.ask(
            None, path, form and urlencode(form), {"Cookie": self.cookie, **headers}
        )

"""What the demo does and says. Each claim is checked against the workers or the disk."""

import os
import time
from contextlib import closing

import click

from distrib.cli.common import WaitOptions
from distrib.cli.demo.shop import NODES, PRODUCT, WORKERS, Shop
from distrib.cli.demo.stage import DemoFailedError, Stage
from distrib.cli.output.progress import follow, print_report
from distrib.cli.output.report import headline

_PAGES = 200


class _Story:
    def __init__(self, shop: Shop) -> None:
        self.shop = shop

    def play(self) -> None:
        shop = self.shop
        _say(f"Three nodes share a SQLite database. On each, {WORKERS} processes cache a price.")
        shop.open(price=10)
        self.wait_for_workers("10 cached")

        _say("The usual bug: the price changes, and every process serves the old one.")
        self.update(11, purge=False)
        self.expect_workers("10 cached")

        _say("One transaction changes the price and purges its tag.")
        self.update(12)
        self.wait_for_workers("12 cached", since_commit=True)

        _say("Stopping web-3's agent. Its processes stop caching, so they cannot go stale.")
        shop.stage.stop_agent("web-3")
        self.update(13)
        self.wait_for_workers("13 cached", web_3="13 uncached", since_commit=True)

        _say("A broadcast runs a command on every node, and names those that have not answered.")
        missed = self.clear_pages()
        self.expect_pages(web_3=_PAGES)

        _say("Starting web-3's agent again. It runs what it missed, and its processes cache again.")
        shop.stage.start_agents("web-3")
        found = shop.fleet.find(missed)
        click.echo(f"$ distrib status {missed}\n{headline(found)}")
        if print_report(found.wait(30), as_json=False):
            raise DemoFailedError("web-3 did not catch up")
        self.expect_pages(web_3=0)
        self.wait_for_workers("13 cached")
        _say("Every process is fresh. To set up your own fleet: distrib init")

    def update(self, price: int, purge: bool = True) -> None:
        statement = f"UPDATE products SET price = {price} WHERE id = {PRODUCT}"
        tag = f"product:{PRODUCT}"
        with self.shop.database as db:
            click.echo(f'>>> with db:\n...     db.execute("{statement}")')
            db.execute(statement)
            if purge:
                click.echo(f'...     fleet.purge(tags=["{tag}"], within=db)')
                self.shop.fleet.purge(tags=[tag], within=db)

    def wait_for_workers(
        self, answer: str, web_3: str | None = None, since_commit: bool = False
    ) -> None:
        began, wanted = time.monotonic(), _answers(answer, web_3)
        self.shop.stage.wait_for(lambda: self.shop.answers() == wanted, f"not all serve {answer}")
        _show(wanted)
        if since_commit:
            click.echo(f"All fresh {time.monotonic() - began:.2f} s after the commit.")

    def expect_workers(self, answer: str) -> None:
        _show(found := self.shop.answers())
        if found != _answers(answer):
            raise DemoFailedError(f"not all serve {answer}")

    def clear_pages(self) -> str:
        click.echo(f"Filling each node's cache folder with {_PAGES} pages.")
        for name in NODES:
            for page in range(_PAGES):
                (self.shop.folder / name / f"{page}.html").write_text("stale")
        click.echo("$ distrib broadcast clearCache")
        broadcast = self.shop.fleet.broadcast("clearCache")
        if follow(broadcast, WaitOptions(30)) != 3:
            raise DemoFailedError("the broadcast should end with exit code 3")
        return broadcast.id

    def expect_pages(self, web_3: int) -> None:
        found = {name: len(os.listdir(self.shop.folder / name)) for name in NODES}
        click.echo("Pages on disk: " + ", ".join(f"{name} {n}" for name, n in found.items()))
        if found != {"web-1": 0, "web-2": 0, "web-3": web_3}:
            raise DemoFailedError("the folders do not hold what they should")


def tell_story(stage: Stage) -> None:
    with closing(Shop(stage)) as shop:
        _Story(shop).play()


def _answers(answer: str, web_3: str | None = None) -> dict[str, list[str]]:
    return {name: [answer] * WORKERS for name in NODES} | {"web-3": [web_3 or answer] * WORKERS}


def _show(answers: dict[str, list[str]]) -> None:
    for name, own in answers.items():
        click.echo(f"  {name}  " + "   ".join(f"${it}" for it in own))


def _say(text: str) -> None:
    click.secho(f"\n{text}", bold=True)

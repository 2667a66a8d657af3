import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.report.browser.reader import Reader

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("`make browser` installs Chromium")
    # No name resolves, so that Chromium's own background requests go nowhere.
    rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = [rules, "--disable-gpu", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def visit(browser):
    """Opens a file or an address. The page may then have no fault, and ask no other place."""
    pages, faults = [], []

    def open_page(place, width=1280, **options):
        url = place if isinstance(place, str) else place.as_uri()
        own = url.rpartition("/")[0] if isinstance(place, str) else url
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append("a script ran"), dialog.dismiss()))
        page.on("request", lambda e: e.url.startswith((own, "data:")) or faults.append(e.url))
        page.on(
            "console",
            lambda e: e.type == "error" and "net::ERR" not in e.text and faults.append(e.text),
        )
        pages.append(page)
        page.goto(url)
        return Reader(page)

    yield open_page
    for page in pages:
        page.close()
    assert faults == []

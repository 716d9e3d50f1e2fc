import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise nothing, and ask nobody but its own server."""
    problems = []

    def visit(url, key=None, **options):
        context = stack.enter_context(browser.new_context(**options))
        context.set_default_timeout(120_000)
        own = (url.partition("#")[0], "data:", "blob:")
        context.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "Security Policy" in said.text and problems.append(said))
        page.goto(url)
        if key:
            page.get_by_label("Key", exact=True).fill(key)
            page.keyboard.press("Enter")
        return page

    with ExitStack() as stack:
        yield visit
    assert not problems

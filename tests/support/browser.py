"""Chromium fixtures. Import both into a test module, and request `page`."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.requirements import find_program

# Chromium otherwise contacts Google's servers at every start.
_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


# Playwright keeps an event loop running until it stops, which would break later asyncio tests.
@pytest.fixture(scope="module")
def browser():
    executable = find_program("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=_OFFLINE_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """A new tab. A script error, a console error or a dialog fails the test."""
    tab, errors = browser.new_page(viewport={"width": 1100, "height": 800}), []
    tab.on("pageerror", lambda error: errors.append(str(error)))
    tab.on(
        "console", lambda message: errors.append(message.text) if message.type == "error" else None
    )
    tab.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    yield tab
    tab.close()
    assert not errors

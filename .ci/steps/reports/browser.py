"""Debian's Chromium, headless and cut off from every network."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import BrowserContext, sync_playwright

# The machines that run this may be very busy.
PATIENCE_MS = 120_000


@contextmanager
def chromium() -> Iterator[BrowserContext]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND"],
        )
        context = browser.new_context(offline=True, service_workers="block")
        context.set_default_timeout(PATIENCE_MS)
        try:
            yield context
        finally:
            browser.close()

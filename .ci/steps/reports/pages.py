"""Opens each report page of a folder in a browser, checks it, and leaves screenshots beside it.

Usage: pages.py FOLDER [NAME=VERDICT[:RANK]]...
A page that is named must lead with that verdict, and mark that rank in its timeline.
"""

import sys
from pathlib import Path

from browser import chromium
from playwright.sync_api import Page

MOST_BYTES = 5_000_000
WIDTHS = {"narrow": 400, "wide": 1200}
SECTIONS = ["verdict", "steps", "ranks", "work", "sites", "time", "sizes", "phases", "timeline", "rows"]
OPTIONAL_SECTIONS = {"stacks", "links"}
HANGS = {"missing_rank", "dead_rank", "deadlock"}


def check(page: Page, file: Path, expected: str | None) -> None:
    assert file.stat().st_size < MOST_BYTES, "it is too large to attach"
    trouble: list[str] = []
    page.on("request", lambda r: None if r.url == file.as_uri() else trouble.append(r.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.goto(file.as_uri())

    sections = page.evaluate("[...document.querySelectorAll('section')].map(s => s.id)")
    assert [name for name in sections if name not in OPTIONAL_SECTIONS] == SECTIONS, sections
    assert page.locator("script, img, iframe, link, object").count() == 0, "text became markup"
    for name, width in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, f"overflows {name}"
        box = page.locator("h1").bounding_box()
        assert box and box["y"] + box["height"] < 400, "the verdict is not at the top"
        page.screenshot(path=file.with_name(f"{file.stem}-{name}.png"), full_page=True)

    if expected:
        verdict, _, rank = expected.partition(":")
        assert page.locator("h1 b").inner_text() == verdict, page.locator("h1").inner_text()
        marked = page.locator(".lanes > span.blamed:visible").all_inner_texts()
        assert (f"rank {rank}" in marked) if rank else not marked, marked
        assert (page.locator(".stuck:visible").count() > 0) == (verdict in HANGS)
    if page.locator("#timeline summary").count():
        page.locator("#timeline summary").click()
        assert page.locator("details .lanes > div").first.is_visible()
    assert not trouble, trouble


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    expected = dict(argument.split("=") for argument in sys.argv[2:])
    with chromium() as context:
        for name in sorted({file.stem for file in folder.glob("*.html")} | expected.keys()):
            print(f"page {name}", flush=True)
            with context.new_page() as page:
                check(page, folder / f"{name}.html", expected.get(name))


if __name__ == "__main__":
    main()

"""Draw the README's picture: the tree of a real search.

    python docs/draw_tree.py [DIR]

Without a run folder it searches the quickstart study. It needs the dev extra, and Chromium or
Chrome on the PATH.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import lrsearch

DOCS = Path(__file__).resolve().parent
PICTURE = DOCS / "images" / "tree.png"
WIDTH, HEIGHT = 920, 420


def main() -> None:
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    if (browser := next(filter(None, found), None)) is None:
        sys.exit("Neither Chromium nor Chrome is on the PATH.")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        study = DOCS.parent / "studies" / "quickstart.yaml"
        if sys.argv[1:]:
            result = lrsearch.load(sys.argv[1])
        else:
            result = lrsearch.run(study, output=Path(scratch, "run"))
        figure = result.plot.tree().update_layout(width=WIDTH, height=HEIGHT)
        figure.write_html(html := Path(scratch, "tree.html"), config={"staticPlot": True})
        page = playwright.chromium.launch(executable_path=browser).new_page(device_scale_factor=2)
        page.goto(html.as_uri())
        page.locator(".svg-container").screenshot(path=PICTURE)
    print(PICTURE)


if __name__ == "__main__":
    main()

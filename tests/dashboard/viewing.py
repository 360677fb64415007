"""What a person does with a page, and what any page has to be."""

from urllib.parse import urlsplit

MARKUP = "</script><img src=x onerror=alert(1)>"
_INK = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
    .filter((blue, at, pixels) => at % 4 == 2 && pixels[at + 1] > 200 && blue > pixels[at - 2] + 100).length"""
_VIOLATIONS = """axe.run({resultTypes: ["violations"]}).then(({violations}) => ({violations}))"""


def expect(locator):
    from playwright.sync_api import expect  # not at the top, since `make test` collects these tests without it

    return expect(locator)


class Tab:
    def __init__(self, page):
        self.page, self.errors, self.origins = page, [], set()
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("dialog", lambda dialog: self.errors.append(f"a script has opened {dialog}"))
        page.on("console", self._hear)
        page.on("request", lambda request: self.origins.add(urlsplit(request.url.removeprefix("blob:")).netloc))

    def _hear(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.errors.append(message.text)

    def sign_in(self, cluster, place="", token=None):
        self.page.goto(f"{cluster.url}/#/{place}")
        self.page.get_by_label("Token").fill(token or cluster.admin)
        self.page.keyboard.press("Enter")

    def section(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def rows(self, label):
        return self.page.get_by_role("table", name=label).locator("tbody tr")

    def chart(self, title):
        """It has a line in the first colour."""
        figure = self.page.locator("figure", has=self.page.get_by_text(title, exact=True))
        while figure.locator("canvas").evaluate(_INK) < 20:
            self.page.wait_for_timeout(100)
        return figure

    def press(self, locator, key="Enter"):
        """Get there by the Tab key alone."""
        expect(locator).to_be_visible()
        for _ in range(100):
            if locator.evaluate("element => element === document.activeElement"):
                return self.page.keyboard.press(key)
            self.page.keyboard.press("Tab")
        raise AssertionError(f"the keyboard cannot reach {locator}")

    def is_readable(self):
        """By axe's rules, contrast included, and with nothing beyond the edge of a phone's screen."""
        from axe_playwright_python.base import AXE_SCRIPT, AxeResults

        if not self.page.evaluate("'axe' in window"):  # it is half a megabyte
            self.page.evaluate(AXE_SCRIPT)
        for scheme, width in (("dark", 360), ("light", 1280)):
            self.page.emulate_media(color_scheme=scheme)
            self.page.set_viewport_size({"width": width, "height": 900})
            found = AxeResults(self.page.evaluate(_VIOLATIONS))
            assert not found.violations_count, found.generate_report()
            assert self.page.evaluate("document.documentElement.scrollWidth") <= width
        assert self.page.locator("img[src=x]").count() == 0

"""What a reader does with a page, and what the charts then show."""

import pytest
from playwright.sync_api import expect

# They take minutes, with real jobs and servers.
MARKS = [pytest.mark.slow, pytest.mark.external]


class Reader:
    def __init__(self, page):
        self.page = page

    def figure(self, name):
        """By its ID or its title. It is scrolled to, and drawn."""
        titled = self.page.locator("figure", has=self.page.get_by_text(name, exact=True))
        is_id = name in ("loss", "norm", "rate") or name.startswith("heat-")
        return self.drawn(self.page.locator(f"#{name}") if is_id else titled.first)

    def drawn(self, figure):
        figure.evaluate("each => each.scrollIntoView({block: 'center'})")
        expect(figure).to_contain_class("drawn")
        return figure

    def traces(self, name, role):
        found = self.figure(name).locator(".chart").evaluate("chart => chart.data")
        return [each for each in found if each["meta"]["role"] == role]

    def points(self, name, role="values"):
        traces = self.traces(name, role)
        return [dict(zip(each["x"], each["y"], strict=True)) for each in traces]

    def axis(self, name, axis="xaxis"):
        return self.figure(name).locator(".chart").evaluate(f"chart => chart.layout.{axis}")

    def steps(self):
        return [int(self.page.input_value(each)) for each in ("#from", "#to")]

    def ends(self, name, start, end):
        """Two places in a chart, as shares of its width."""
        area = self.figure(name).locator(".nsewdrag").first.bounding_box()
        return [
            (area["x"] + area["width"] * e, area["y"] + area["height"] / 2) for e in (start, end)
        ]

    def drag(self, name, start, end):
        first, last = self.ends(name, start, end)
        self.page.mouse.move(*first)
        self.page.mouse.down()
        self.page.mouse.move(*last, steps=4)
        self.page.mouse.up()

    def swipe(self, first, last):
        session = self.page.context.new_cdp_session(self.page)
        for step in range(7):
            x, y = (a + (b - a) * step / 6 for a, b in zip(first, last, strict=True))
            kind = "touchMove" if step else "touchStart"
            session.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]}
            )
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def arrived(self):
        """The place that a link has led to."""
        target = self.page.locator(":target")
        expect(target).to_be_in_viewport()
        expect(target).to_be_focused()
        return target

"""The page in a real headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import stepwatch as sw
from stepwatch.report.file import write_report
from tests.report.runs import HOSTILE, eventful
from tests.support import toy

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="`make browser` installs it"),
]


@pytest.fixture(scope="module")
def browser():
    # No name resolves, so that Chromium's own background requests go nowhere.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-gpu", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def show(browser):
    """Opens a report with all its charts drawn. It may then have no fault and make no request."""
    page, faults, requests = browser.new_page(), [], []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append("a script ran"), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(*run_dirs, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(write_report(run_dirs).as_uri())
        page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.locator(".chart:not(.drawn)").first.wait_for(state="detached")
        return page

    yield open_report
    page.close()
    assert faults == []
    assert [each.rpartition("/")[2] for each in requests if not each.startswith("data:")] == [
        "report.html"
    ]


@pytest.mark.parametrize("width", [1280, 380])
def test_the_verdict_comes_first_and_the_charts_are_drawn(show, run_dir, width):
    page = show(eventful(run_dir), width=width)
    assert page.inner_text("h1") == "Finished at step 60, but it needs attention."
    answers = page.locator(".answers").bounding_box()
    assert answers["y"] + answers["height"] < 800
    assert page.evaluate("document.documentElement.scrollWidth") == width
    lines = page.locator("#main .cartesianlayer path.js-line")
    assert lines.count() == 3 and all(each.bounding_box()["width"] > 150 for each in lines.all())
    assert page.locator("#layers image").count() == 2
    headings = page.locator("h2").all_inner_texts()
    assert {"Throughput", "Memory", "Where the time went"} <= set(headings)
    assert not {"Compression", "Ranks side by side", "Your metrics", "Evaluation"} & set(headings)
    assert (
        page.locator(".small").count() == page.locator(".small:has(.scatterlayer .trace)").count()
    )


def test_one_drag_zooms_all_three_curves_and_a_click_finds_the_incident(show, run_dir):
    page = show(eventful(run_dir))
    page.locator("#main").scroll_into_view_if_needed()
    mark = page.locator("#main .xy9 .point").first.bounding_box()
    page.mouse.click(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2, delay=100)
    assert "Skipped step 5" in page.inner_text("article:target")

    page.locator("#main").scroll_into_view_if_needed()
    widths = lambda: [each.bounding_box()["width"] for each in page.locator("#main .js-line").all()]  # noqa: E731
    before, area = widths(), page.locator("#main .xy2 .nsewdrag").bounding_box()
    page.mouse.move(area["x"] + area["width"] * 0.4, area["y"] + 50)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] * 0.6, area["y"] + 50, steps=4)
    page.mouse.up()
    low, high = page.evaluate("document.getElementById('main').layout.xaxis.range")
    assert 20 < low < high < 40
    assert all(new > old for new, old in zip(widths(), before, strict=True))


def test_hostile_names_are_text_and_runs_are_overlaid(show, run_dir):
    class Hostile(sw.Callback):
        def on_step_end(self, run):
            run.log({HOSTILE: 1, f"grad_norm/{HOSTILE[:45]}": 2, "lone\ud800": 3})
            run.report(HOSTILE, HOSTILE, action=HOSTILE, evidence={HOSTILE: HOSTILE})

    toy.train(run_dir / "a", 2, run_name=HOSTILE[:58], callbacks=[Hostile()])
    toy.train(run_dir / "b", 4, run_name="<b>plain</b>")
    page = show(run_dir / "a", run_dir / "b")
    assert page.locator("#main .cartesianlayer path.js-line").count() == 6
    assert page.locator(".legendtext").all_text_contents()[:2] == [HOSTILE[:58], "<b>plain</b>"]
    assert page.locator("#layers .ytick").all_text_contents() == [HOSTILE[:45]]
    for place in ("figcaption", "article p", "article h4", ".fields dd", ".answers li"):
        assert any(HOSTILE in text for text in page.locator(place).all_text_contents()), place
    assert page.locator("img, a[href^=http], svg a").count() == 0


def test_a_constant_learning_rate_is_not_drawn_as_zero(show, run_dir):
    toy.train(run_dir)
    layout = "document.getElementById('main').layout"
    assert show(run_dir).evaluate(f"{layout}.yaxis3.range") == pytest.approx([0, 0.0125])


def test_a_run_with_no_steps(show, run_dir):
    toy.train(run_dir, 0)
    assert show(run_dir).inner_text("h1") == "Finished with no step recorded."

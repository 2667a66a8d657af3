"""The served pages in a real headless Chromium, while real jobs train, crash and are killed."""

import re

import pytest
from playwright.sync_api import expect

import stepwatch as sw
from stepwatch.report.file import write_report
from tests.report.browser.reader import MARKS
from tests.report.runs import HOSTILE, made_up, on_demand, released, served
from tests.support import toy
from tests.support.faults import BadLoss

pytestmark = MARKS


def test_a_live_run_is_followed_through_a_nan_a_kill_a_resume_and_a_crash(visit, tmp_path):
    run_dir = tmp_path / "runs/live"
    run_dir.parent.mkdir()
    with served(run_dir.parent) as (address, server):
        listing, reader = visit(address).page, visit(address)
        page, headline = reader.page, reader.page.locator("h1")
        expect(listing.locator("main")).to_contain_text("no run under these folders yet")
        with on_demand(run_dir) as (_, train_until):
            train_until(30)
            page.get_by_role("link", name="live").click()
            expect(headline).to_have_text("Running, at step 30, and healthy.")
            snapshot = visit(write_report(run_dir)).page
            expect(snapshot.locator("#snapshot")).to_be_in_viewport()
            reader.drag("loss", 0.35, 0.65)
            page.locator(".checks summary").click()
            train_until(55)
            expect(headline).to_have_text("Running, at step 55, and healthy after some trouble.")
            assert reader.steps() == [10, 20]
            expect(page.locator(".checks summary")).to_be_focused()
            expect(page.locator(".checks ul")).to_be_visible()
        expect(headline).to_have_text("Died at step 55.")
        expect(listing.locator("tbody .pill")).to_have_text("failed")
        page.get_by_text("The process is gone.").click()
        expect(reader.arrived()).to_contain_text("Its last record is of step 55, at 20")

        with on_demand(run_dir) as (job, train_until):
            expect(headline).to_contain_text("Running, at step 40,")
            train_until(50)
            train_until("no number")
            job.wait()
        expect(headline).to_have_text("Crashed after step 50.")
        expect(page.locator("#launch-0-1")).to_contain_text("Verified on the loaded state and")
        assert reader.axis("loss")["range"] == pytest.approx([10, 20], abs=0.1)
        page.get_by_text("All steps").click()
        logged = {n: v for n, v in toy.series(run_dir, "train/loss").items() if n <= 50 and n != 45}
        (drawn,) = reader.points("loss")
        assert drawn.pop(None) is None and drawn == pytest.approx(logged, rel=1e-5)
        page.get_by_text("The job was killed after step 55").click()
        around = reader.drawn(reader.arrived().locator("figure").first).locator(".chart")
        assert around.evaluate("chart => chart.data[0].x.at(-1)") == 55

        server.kill()
        expect(page.locator("#offline")).to_contain_text("the server does not answer")
        expect(page.locator("#offline")).to_be_in_viewport()


def test_a_zoom_fetches_every_step(visit, run_dir):
    made_up(run_dir, [{"step": n, "train/loss": n % 7, "mine": n % 5} for n in range(1, 50_001)])
    with served(run_dir) as (address, _):
        reader = visit(f"{address}report?run=run")
        expect(reader.figure("loss")).to_contain_text("Range and mean")
        reader.drag("loss", 0.5, 0.515)
        first, last = reader.steps()
        for name, period in [("loss", 7), ("mine", 5)]:
            assert reader.points(name) == [{n: n % period for n in range(first, last + 1)}]


def test_a_new_run_in_the_folder_ends_the_zoom(visit, run_dir):
    toy.train(run_dir, 40)
    with served(run_dir) as (address, _):
        reader = visit(f"{address}report?run=run")
        reader.drag("loss", 0.5, 0.75)
        assert reader.steps()[0] > 15
        toy.train(run_dir, 10)
        expect(reader.page.locator("h1")).to_contain_text("Finished at step 10,")
        assert list(reader.points("loss")[0]) == list(range(1, 11))
        first, last = reader.steps()
        assert first <= 1 and last == 10


def test_markers_that_overlap_show_their_number(visit, run_dir):
    toy.train(run_dir, 300, callbacks=[BadLoss([20, 200, 202, 204])])
    with served(run_dir) as (address, _):
        reader = visit(f"{address}report?run=run")
        reader.figure("loss")
        expect(reader.page.locator("a.marker")).to_have_attribute("title", re.compile("^Step 20:"))
        expect(reader.page.locator("details.marker summary")).to_have_text("3")


def test_the_list_keeps_its_order_and_ticks_and_compares_runs(visit, tmp_path):
    released(tmp_path / "runs/old")
    toy.train(tmp_path / "runs/long", 20)
    with served(tmp_path / "runs") as (address, _):
        reader = visit(address)
        page = reader.page
        page.get_by_role("button", name="Step", exact=True).click()
        for name in ("old", "long"):
            page.get_by_label(f"Compare {name}").check()
        toy.train(tmp_path / "runs/middle", 10)
        expect(page.locator("td.name a")).to_have_text(["old", "middle", "long"])
        page.get_by_text("Compare the ticked runs").click()
        expect(page.locator("h1")).to_have_text("2 runs compared")
        assert [len(each) for each in reader.points("rate")][-1] == 20


@pytest.mark.parametrize("is_served", [False, True])
def test_hostile_names_are_text(visit, run_dir, is_served, monkeypatch):
    class Hostile(sw.Callback):
        def on_step_end(self, run):
            run.log({HOSTILE: 1, f"grad_norm/{HOSTILE[:45]}": 2, "lone\ud800": 3})
            run.report(HOSTILE, HOSTILE, action=HOSTILE, evidence={HOSTILE: HOSTILE})

    odd = "<img src=x onerror=alert(1)>&run=\"'#?%41"
    toy.train(run_dir / "b", 4, run_name="<b>plain</b>")
    monkeypatch.setattr("sys.argv", ["train.py", "--<img src=x>", f"--a{odd[:28]}"])
    toy.train(run_dir / odd, 2, run_name=HOSTILE[:58], callbacks=[Hostile()])
    with served(run_dir) as (address, _):
        reader = visit(address if is_served else write_report([run_dir / odd, run_dir / "b"]))
        page = reader.page
        if is_served:
            expect(page.locator("td.name a")).to_have_text([odd, "b"])
            page.get_by_text("Compare all").click()
        names = [odd, "b"] if is_served else [HOSTILE[:58], "<b>plain</b>"]
        expect(page.locator("#run-legend label")).to_have_text(names)
        assert reader.figure("heat-0").locator(".ytick").all_text_contents() == [HOSTILE[:45]]
        for place in ("figcaption", "article p", "article h4", ".fields dd", ".answers li"):
            assert any(HOSTILE in text for text in page.locator(place).all_text_contents()), place
        assert HOSTILE[:90] in page.locator(".marker").first.get_attribute("title")
        page.locator("#run-legend input").last.uncheck()
        dot = reader.figure("loss").locator(".point").first.bounding_box()
        page.mouse.move(dot["x"] + 2, dot["y"] + 2, steps=3)
        expect(page.locator(".hovertext")).to_contain_text(names[0])
        assert page.locator("img, a[href^=http], svg a").count() == 0

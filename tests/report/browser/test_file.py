"""The one-file report in a real headless Chromium."""

import math
import random
import statistics

import pytest
import torch
from playwright.sync_api import expect

import stepwatch as sw
from stepwatch.report.file import write_report
from tests.report.browser.reader import MARKS
from tests.report.runs import eventful, made_up, released
from tests.support import toy
from tests.support.processes import torchrun

pytestmark = MARKS


class Log(sw.Callback):
    def __init__(self, metrics):
        self._metrics = metrics

    def on_step_end(self, run):
        run.log(self._metrics(run.step))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_report(eventful(tmp_path_factory.mktemp("eventful") / "run"))


@pytest.mark.parametrize("width", [1280, 380])
def test_the_verdict_comes_first_and_the_charts_are_drawn(visit, report, width):
    reader = visit(report, width)
    page = reader.page
    assert page.inner_text("h1") == "Finished at step 60, but it needs attention."
    expect(page.locator(".answers h3").last).to_be_in_viewport()
    for name in ("loss", "norm", "rate", "speed/step_s"):
        assert reader.figure(name).locator("path.js-line").last.bounding_box()["width"] > 150
    assert reader.figure("heat-0").locator("image").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("#snapshot").count() == 0
    assert "Verified on the loaded state." in page.inner_text("#launch-0-1")


def test_each_item_of_the_first_screen_leads_to_its_cause_and_back(visit, report):
    reader = visit(report)
    reached = {}
    for link in reader.page.locator(".answers a").all():
        link.click()
        target = reader.arrived()
        reached[link.inner_text()] = target.inner_text()
        if "#incident" in reader.page.url:
            assert reader.drawn(target.locator("figure").first).locator("path.js-line").count()
        target.get_by_text("Back", exact=True).click()
        expect(link).to_be_focused()
        expect(link).to_be_in_viewport()
        assert reader.page.url.endswith("#verdict-0")
    story = reached["Loss or gradients not finite, at step 5."]
    assert "Skipped step 5" in story and "The cause is the data" in story and "SAMPLES" in story
    assert "Restored" in reached["Rolled back from step 40 to 20."]
    assert len(reached) >= 6


def test_each_marker_leads_on_though_it_overlaps_and_a_second_time(visit, report):
    reader = visit(report)
    page, titles = reader.page, []
    for _ in range(2):
        page.locator("a.marker").first.click()
        assert "Skipped step 5" in reader.arrived().inner_text()
    for link in page.locator("details.marker a").all():
        page.locator("details.marker summary").click()
        link.click()
        titles.append(reader.arrived().locator("h4").inner_text())
    assert sorted(each.split()[1] for each in titles) == ["resume", "rollback"]
    reader.arrived().get_by_text("Back", exact=True).click()
    expect(page.locator("details.marker a").last).to_be_in_viewport()
    page.get_by_label("Step 30: Restart").click()
    assert reader.arrived().get_attribute("id") == "launch-0-1"


def test_a_finding_leads_to_its_incident(visit, run_dir):
    model = toy.Regressor()
    toy.train(run_dir, 20, model=model, optimizer=torch.optim.SGD(model.net[3].parameters()))
    reader = visit(write_report(run_dir))
    reader.page.locator(".checks summary").click()
    assert "replica_drift: there is one rank" in reader.page.inner_text(".checks")
    reader.page.locator(".checks a").click()
    assert "Finding: not_optimized" in reader.arrived().inner_text()


@pytest.mark.parametrize("dragged", ["norm", "heat-0", "speed/step_s"])
def test_a_drag_on_any_chart_zooms_all_and_refits_them(visit, report, dragged):
    reader = visit(report)
    reader.drag(dragged, 0.41, 0.59)
    first, last = reader.steps()
    assert (first, last) == (24, 36)
    for name in ("loss", "norm", "rate", "heat-0", "memory/rss_bytes"):
        assert reader.axis(name)["range"] == pytest.approx([first, last], abs=0.1)
    reader.figure("loss").locator(".log").uncheck()
    losses = [v for n, v in toy.series(report.parent, "train/loss").items() if first <= n <= last]
    margin = (max(losses) - min(losses)) / 20
    expected = [min(losses) - margin, max(losses) + margin]
    assert reader.axis("loss", "yaxis")["range"] == pytest.approx(expected, abs=1e-3)
    reader.page.mouse.dblclick(*reader.ends(dragged, 0.5, 0.5)[0])
    assert reader.steps() == [0, 60]


def test_the_rate_panel_has_every_group_and_says_what_its_log_scale_hides(visit, run_dir):
    model = toy.Regressor()
    groups = [{"params": model.net[0].parameters()}, {"params": model.net[3].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    factors = [lambda n: 1, lambda n: 0 if n < 2 else 1e-4 if n < 10 else 1e-3]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
    toy.train(run_dir, 30, model=model, optimizer=optimizer, scheduler=scheduler)
    reader = visit(write_report(run_dir))
    assert reader.axis("rate", "yaxis")["type"] == "log"
    assert [(each[10], each[11]) for each in reader.points("rate")] == [(0.01, 0.01), (1e-6, 1e-5)]
    expect(reader.figure("rate")).to_contain_text("hides 2 values of 0 or less")
    reader.figure("rate").locator(".log").uncheck()
    expect(reader.figure("rate")).not_to_contain_text("hides")


def test_a_thinned_curve_jumps_where_the_run_jumped(visit, run_dir):
    noise = random.Random(0)
    levels = {n: 9 if n > 20_005 or n == 5000 else 1 for n in range(1, 40_001)}
    made_up(
        run_dir, [{"step": n, "train/loss": e + noise.random() / 10} for n, e in levels.items()]
    )
    reader = visit(write_report(run_dir))
    (mean,) = reader.traces("loss", "mean")
    assert len(mean["y"]) > 4000
    for before, after in zip(mean["y"], mean["y"][1:], strict=False):
        assert None in (before, after) or (int(before) == int(after) and int(after) in (1, 9))
    (band,) = reader.traces("loss", "band")
    high = [x for x, y in zip(band["x"], band["y"], strict=True) if x and x < 19_000 and y > 9]
    assert min(high) <= 5000 <= max(high) < min(high) + 20
    expect(reader.figure("loss")).to_contain_text("up to 16 steps")
    reader.page.select_option("#smoothing", "10")
    expect(reader.figure("loss")).to_contain_text("median of their means over 16 steps")
    (smoothed,) = reader.traces("loss", "smoothed")
    assert max(y for x, y in zip(smoothed["x"], smoothed["y"], strict=True) if x < 19_000) < 1.1


def test_no_line_crosses_a_long_stretch_without_values(visit, run_dir):
    made_up(run_dir, [{"step": n, "mine": n} for n in (1, 2, 3, 4, 500, 501, 502)])
    (line,) = visit(write_report(run_dir)).traces("mine", "values")
    assert line["x"] == [1, 2, 3, 4, None, 500, 501, 502]


def test_every_metric_can_be_found_and_smoothed(visit, run_dir):
    scores = Log(lambda n: {**{f"eval/class{i}": i * n for i in range(40)}, "eval/loss": 1 / n})
    toy.train(run_dir, 40, callbacks=[scores])
    reader = visit(write_report(run_dir))
    page = reader.page
    section = page.locator(".section", has_text="Evaluation")
    assert section.locator("figcaption b").first.inner_text() == "eval/loss"
    section.get_by_text("Show all 41").click()
    assert section.locator("figure").count() == 41
    page.get_by_label("Find a metric").press_sequentially("CLASS39")
    assert page.locator("#sections figure").count() == 1
    assert reader.points("eval/class39") == [{n: 39 * n for n in range(1, 41)}]
    page.select_option("#smoothing", "10")
    losses = toy.values(run_dir, "train/loss")
    medians = {n: statistics.median(losses[max(n - 10, 0) : n]) for n in range(1, 41)}
    assert reader.points("loss", "smoothed")[0] == pytest.approx(medians, rel=1e-4)


def test_dark_mode_redraws_the_charts(visit, report):
    reader = visit(report)
    tick = reader.figure("loss").locator(".ytick text").first
    for scheme, ink in [("dark", "rgb(152, 162, 179)"), ("light", "rgb(98, 108, 126)")]:
        reader.page.emulate_media(color_scheme=scheme)
        expect(tick).to_have_css("fill", ink)


def test_a_phone_can_zoom_and_scroll_and_tell_layers_apart(visit, run_dir):
    names = [f"model.layers.{n}.self_attn.{p}_proj.lora_A.weight" for n in range(6) for p in "qk"]
    toy.train(run_dir, 50, callbacks=[Log(lambda n: {f"grad_norm/{each}": n for each in names})])
    reader = visit(write_report(run_dir), 380, has_touch=True, is_mobile=True)
    labels = reader.figure("heat-0").locator(".ytick text")
    assert len(set(labels.all_text_contents())) == 12
    assert all(each.bounding_box()["x"] > 10 for each in labels.all())
    reader.swipe(*reader.ends("loss", 0.21, 0.59))
    assert reader.steps() == [10, 30]
    (x, y), _ = reader.ends("loss", 0.5, 0.5)
    before = reader.page.evaluate("scrollY")
    reader.swipe((x, y), (x, y - 150))
    reader.page.wait_for_function(f"() => scrollY > {before + 50}")
    assert reader.steps() == [10, 30]


def test_the_keyboard_reaches_everything(visit, report):
    reader = visit(report)
    page, keys = reader.page, reader.page.keyboard
    reader.figure("loss")
    controls = "[...document.querySelectorAll('a, button, input, select, summary')]"
    page.evaluate("addEventListener('focusin', (event) => event.target.wasReached = true)")
    for _ in range(page.evaluate(f"{controls}.length") + 5):
        keys.press("Tab")
    missed = (
        f"{controls}.filter((e) => e.checkVisibility() && !e.wasReached).map((e) => e.outerHTML)"
    )
    assert page.evaluate(missed) == []
    for name, steps in [("Zoom in", [15, 45]), ("Later steps", [30, 60]), ("Zoom out", [15, 60])]:
        page.get_by_label(name).press("Enter")
        assert reader.steps() == steps
    page.get_by_label("First step").fill("2")
    keys.press("Enter")
    assert reader.steps() == [2, 60]
    page.get_by_label("Last step").press("Control+a")
    keys.type("60")
    page.get_by_label("Zoom in").press("Enter")
    assert reader.steps() == [16, 46]
    page.get_by_text("All steps").press("Enter")
    reader.figure("loss")
    page.locator("a.marker").first.press("Enter")
    assert "Skipped step 5" in reader.arrived().inner_text()
    for key in ("Tab", "Enter"):
        keys.press(key)
    assert reader.steps() == [0, 55]


def test_a_sweep(visit, tmp_path):
    rates = {f"run{n}": 10 ** (-3.5 + (7 * n % 20) / 10) for n in range(20)}
    for name, rate in rates.items():
        model = toy.Regressor()
        options = {"optimizer": torch.optim.SGD(model.parameters(), lr=rate), "model": model}
        toy.train(tmp_path / name, 20, callbacks=[sw.GradMonitor(name == "run3")], **options)
    reader = visit(write_report([tmp_path / name for name in rates]))
    page = reader.page
    losses = {name: sum(toy.values(tmp_path / name, "train/loss")[-2:]) for name in rates}
    assert page.inner_text("tr.best label").strip() == min(losses, key=losses.get)
    for column, values, reverse in [
        ("lr", rates, False),
        ("lr", rates, True),
        ("Final loss", losses, False),
    ]:
        page.get_by_role("button", name=column, exact=False).and_(
            page.locator("th button")
        ).first.click()
        names = [each.strip() for each in page.locator("td.name label").all_inner_texts()]
        assert names == sorted(values, key=values.get, reverse=reverse)
    colors = [each["line"]["color"] for each in reader.traces("loss", "values")]
    colors = [bytes.fromhex(each[1:]) for each in colors]
    assert min(math.dist(a, b) for i, a in enumerate(colors) for b in colors[:i]) > 30

    page.locator("#layers summary").click()
    expect(reader.figure("heat-3")).to_be_visible()
    page.locator("#run-legend label").nth(3).hover()
    page.wait_for_function("() => loss.querySelector('.chart').data?.[0].opacity < 1")
    page.locator("#run-legend input").nth(3).uncheck()
    expect(page.locator('table [data-shows="3"]')).not_to_be_checked()
    expect(page.locator("#heat-3")).to_be_hidden()
    for name in ("loss", "rate", "speed/step_s"):
        shown = [each["meta"]["run"] for each in reader.traces(name, "values")]
        assert shown == [n for n in range(20) if n != 3]


TWO_RANKS = """
import sys, torch
from tests.support import toy
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(toy.Regressor())
with toy.watch(sys.argv[1], model)[1] as watch:
    for x, y in watch.batches(toy.batches(20, seed=rank)):
        watch.backward(model(x * (float("nan") if rank and watch.clock.step == 7 else 1), y))
        watch.log({"mine": rank + 1}, reduce="local")
        watch.step()
torch.distributed.destroy_process_group()
"""


def test_two_ranks(visit, run_dir, tmp_path):
    (tmp_path / "job.py").write_text(TWO_RANKS)
    torchrun(tmp_path / "job.py", run_dir)
    reader = visit(write_report(run_dir))
    assert [set(each.values()) for each in reader.points("mine")] == [{1}, {2}]
    expect(reader.figure("mine").locator(".legend")).to_have_text("rank 0rank 1")
    reader.page.get_by_text("Loss or gradients not finite, at step 8.").click()
    assert "rank 1" in reader.arrived().locator("h4").inner_text()


def test_a_run_folder_of_the_release(visit, run_dir):
    reader = visit(write_report(released(run_dir)))
    assert reader.points("loss")[0] == pytest.approx(toy.series(run_dir, "train/loss"), rel=1e-5)
    reader.page.locator(".answers a").first.click()
    assert "own incident." in reader.arrived().inner_text()
    reader.drag("loss", 0.4, 0.8)
    assert reader.steps() == [2, 5]


def test_links_stay_in_a_notebooks_frame(visit, report, tmp_path):
    (tmp_path / "notebook.html").write_text(report._repr_html_(), "utf-8-sig")
    frame = visit(tmp_path / "notebook.html").page.frame_locator("iframe")
    frame.get_by_text("Skipped 1 non-finite step.").click()
    expect(frame.locator("article:focus")).to_contain_text("Skipped step 5")


def test_a_constant_learning_rate_is_not_drawn_as_zero(visit, run_dir):
    toy.train(run_dir)
    assert visit(write_report(run_dir)).axis("rate", "yaxis")["range"] == pytest.approx([0, 0.0125])


def test_a_run_with_no_steps(visit, run_dir):
    toy.train(run_dir, 0)
    assert visit(write_report(run_dir)).page.inner_text("h1") == "Finished with no step recorded."

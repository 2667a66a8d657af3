// Lays out a figure for each chart, and finds metrics by name.
const FIRST_CHARTS = 12;
const unfolded = new Set();

const figureOf = (chart) => make("figure", { id: chart.id, "data-run": chart.run, "data-figure": "" });

function furnish(figure, chart) {
  const isHeat = chart.section === "heat";
  const whose = data.runs.length > 1 && chart.run !== null && !chart.span && data.runs[chart.run].name;
  const log = make("input", { type: "checkbox", class: "log", "aria-label": `Log scale for ${chart.title}` });
  figure.append(
    make("figcaption", {},
      make("b", {}, !isHeat && chart.title, whose && make("span", { class: isHeat ? "" : "quiet" }, ` ${whose}`)),
      make("span", { class: "legend" }), !isHeat && make("label", {}, log, " log")),
    make("div", { class: chart.span ? "chart" : "chart zooms", role: "img", "aria-label": chart.title }),
    make("p", { class: "quiet remarks" }));
}

function caption(figure, keys, remarks) {
  patch(figure.querySelector(".legend"), keys.map(({ name, tint, dash }) =>
    make("span", {}, make("i", { style: `border-top: 2px ${["solid", "dotted", "dashed"][dash]} var(--${tint})` }), name)));
  figure.querySelector(".remarks").textContent = remarks.filter(Boolean).join(" ");
}

function sectionElement({ title, is_folded: isFolded }, index, charts, isSearching) {
  const shown = unfolded.has(title) ? charts : charts.slice(0, FIRST_CHARTS);
  // A search has sections of its own, so that those that were folded open for it alone.
  return make("details", { id: `${isSearching ? "found" : "section"}-${index}`, class: "section", open: (isSearching || !isFolded) && "" },
    make("summary", {}, make("h3", {}, title), ` ${count(charts.length)}`),
    make("div", { class: "grid" }, ...shown.map(figureOf)),
    shown.length < charts.length && make("button", { "data-unfolds": title }, `Show all ${count(charts.length)}`));
}

const searchedIn = ({ title }) => title.replace(/^lr\//, "learning rate $&").replace(/^grad[_/]/, "gradient $&").toLowerCase();

function layOut() {
  const bySection = Map.groupBy(data.charts, (chart) => chart.section);
  const chartsIn = (section) => bySection.get(section) ?? [];
  patch($("panels"), chartsIn("main").map(figureOf));
  patch($("heat-maps"), chartsIn("heat").map(figureOf));
  $("layers").hidden = !chartsIn("heat").length;
  $("curves-help").textContent = !chartsIn("main").length ? "No loss, gradient norm or learning rate has been logged."
    : "Drag across any chart to zoom all of them, and double-click to go back. Click a marker to read about it."
    + (data.runs.some((run) => run.undone.length) ? " A rollback undid the shaded steps." : "")
    + (data.omits_incidents ? " Of many incidents, only the earliest and the latest of each kind are marked." : "");
  patch($("run-legend"), data.runs.length < 2 ? [] : data.runs.map((run, index) => make("label", { "data-highlights": index },
    make("input", { type: "checkbox", "data-shows": index, checked: isShown(index) && "" }),
    make("i", { style: `border-top: 4px ${["solid", "dotted", "dashed"][Math.floor(index / COLORS) % 3]} var(--${runColor(index)})` }), run.name)));

  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (chart) => isShown(chart.run) && words.every((word) => searchedIn(chart).includes(word));
  const found = data.sections.map((section) => chartsIn(section.title).filter(matches));
  const total = data.sections.reduce((sum, section) => sum + chartsIn(section.title).length, 0);
  $("found").textContent = words.length ? `${count(found.flat().length)} of ${count(total)}` : count(total);
  patch($("sections"), data.sections.flatMap((section, index) =>
    found[index].length ? [sectionElement(section, index, found[index], words.length > 0)] : []));
  watchFigures();
}

$("search").oninput = layOut;
on("click", "[data-unfolds]", (button) => {
  const grid = button.previousSibling;
  unfolded.add(button.dataset.unfolds);
  layOut();
  reveal(grid.children[FIRST_CHARTS], "nearest");
});
on("change", ".log", (box) => {
  box.dataset.isChosen = "";
  redraw();
});

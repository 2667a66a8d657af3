// Draws each chart when it is about to be seen, and again when anything that it shows has changed.
const dark = matchMedia("(prefers-color-scheme: dark)");
const watched = new Set(), near = new Set(), drawnAs = new WeakMap();
const received = new Map(); // For each chart, its lines as text and the steps that were asked for.
let charts = new Map(), hurry = () => {}, isScheduled = false;

const watcher = new IntersectionObserver((entries) => {
  entries.forEach(({ target, isIntersecting }) => near[isIntersecting ? "add" : "delete"](target));
  redraw();
  if ([...near].some(({ id }) => !isCurrent(id))) hurry();
}, { rootMargin: "400px" });

function watchFigures() {
  charts = new Map(data.charts.map((chart) => [chart.id, chart]));
  for (const figure of [...watched].filter((each) => !each.isConnected)) {
    watcher.unobserve(figure);
    [watched, near].forEach((set) => set.delete(figure));
    Plotly.purge(figure.querySelector(".chart"));
  }
  for (const figure of all("[data-figure]").filter((each) => !watched.has(each))) {
    furnish(figure, charts.get(figure.id));
    watched.add(figure);
    watcher.observe(figure);
  }
}

// Smoothing needs the steps before the first one shown.
const stepsToAsk = () => view.span ? `&from=${Math.max(0, view.span[0] - view.smoothing)}&to=${view.span[1]}` : "";
const isCurrent = (id) => !IS_SERVED || received.get(id)?.steps === (charts.get(id).span ? "" : stepsToAsk());

function draw(figure) {
  const chart = charts.get(figure.id), lines = data.lines[figure.id];
  if (!lines || !figure.clientWidth) return;
  const shared = chart.span ? [] : [shownSpan(), view.smoothing, [...view.hidden], view.highlighted, data.markers.length];
  const state = JSON.stringify([shared, figure.clientWidth, dark.matches, figure.querySelector(".log")?.checked]);
  const before = drawnAs.get(figure);
  if (before?.state !== state || before.lines !== lines) {
    drawnAs.set(figure, { state, lines });
    (chart.section === "heat" ? drawHeatMap : drawLines)(figure, chart, lines);
  }
  figure.classList.toggle("drawn", isCurrent(figure.id));
}

function redraw() {
  watched.forEach((figure) => figure.classList.remove("drawn"));
  if (isScheduled) return;
  isScheduled = true;
  requestAnimationFrame(() => {
    isScheduled = false;
    showSpan();
    drawMarkers();
    near.forEach(draw);
  });
}

function viewChanged() {
  layOut();
  showSpan();
  redraw();
  hurry();
}

function address() {
  // The curves around an incident no longer change once the run is past them.
  const isFinal = (id) => received.get(id)?.last > charts.get(id).span?.[1];
  const ids = [...near].map((figure) => figure.id).filter((id) => !isFinal(id));
  return `report.json${location.search}${ids.map((id) => `&chart=${id}`).join("")}${stepsToAsk()}`;
}

function update({ parts, lines, ...rest }, asked) {
  if (rest.runs.some((run, index) => run.id !== data.runs[index].id)) view.span = null; // A new run has the folder.
  data = { ...rest, lines: data.lines };
  showParts(parts);
  layOut();
  for (const [id, own] of Object.entries(lines)) {
    const text = JSON.stringify(own), { span, run } = charts.get(id);
    if (received.get(id)?.text !== text) data.lines[id] = own;
    const steps = span ? "" : asked.match(/&from=\d+&to=\d+$/)?.[0] ?? "";
    received.set(id, { text, steps, last: span && !data.is_reading ? data.runs[run].last : -1 });
  }
  redraw();
}

dark.onchange = redraw;
addEventListener("resize", redraw);
addEventListener("beforeprint", () => watched.forEach(draw));
layOut();
redraw();
if (IS_SERVED) hurry = follow(address, update);

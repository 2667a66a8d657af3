// What all charts share: the steps, the smoothing and the runs that are shown.
let data = JSON.parse($("data").textContent);
const view = { span: null, smoothing: 0, hidden: new Set(), highlighted: null };
const FEWEST_STEPS = 2;
const isShown = (run) => !view.hidden.has(run);

function wholeSpan() {
  const steps = [
    ...data.runs.flatMap((run, index) => isShown(index) ? [run.first, run.last] : []),
    ...data.markers.flatMap((marker) => isShown(marker.run) ? [marker.step] : []),
  ];
  const first = steps.length ? Math.min(...steps) : 0;
  return [first, Math.max(...steps, first + 1)];
}

const shownSpan = () => view.span ?? wholeSpan();

// With a margin, so that a point at either end is not cut in half.
function axisRange([first, last] = shownSpan()) {
  const margin = (last - first) / 200;
  return [first - margin, last + margin];
}

function zoomTo(from, to) {
  const [first, last] = wholeSpan();
  all("#from, #to").forEach((input) => delete input.dataset.isEdited);
  from = Math.max(first, Math.min(Math.floor(from), last - FEWEST_STEPS));
  to = Math.max(Math.ceil(to), from + FEWEST_STEPS);
  view.span = from <= first && to >= last ? null : [from, Math.min(to, Math.max(last, from + 1))];
  viewChanged();
}

function moveBy(share) {
  const [from, to] = shownSpan(), [first, last] = wholeSpan();
  const steps = Math.min(Math.max(Math.round(share * (to - from)), first - from), last - to);
  zoomTo(from + steps, to + steps);
}

function widenBy(factor) {
  const [from, to] = shownSpan(), more = (factor - 1) * (to - from) / 2;
  zoomTo(from - more, to + more);
}

function showRun(run, shows) {
  if (shows === isShown(run)) return;
  view.hidden[shows ? "delete" : "add"](run);
  all(`[data-shows="${run}"]`).forEach((box) => box.checked = shows);
  hiding.textContent = [...view.hidden].map((each) =>
    `[data-run="${each}"] { display: none; } [data-highlights="${each}"] { opacity: 0.55; }`).join("\n");
  view.highlighted = null;
  viewChanged();
}

function highlight(run) {
  run = isShown(run) ? run : null;
  if (run !== view.highlighted) {
    view.highlighted = run;
    redraw();
  }
}

function showSpan() {
  const span = shownSpan();
  ["from", "to"].forEach((id, end) => {
    if (!("isEdited" in $(id).dataset)) $(id).value = span[end];
  });
}

const hiding = document.head.appendChild(make("style", {}));
on("change", "[data-shows]", (box) => showRun(Number(box.dataset.shows), box.checked));
for (const type of ["pointerover", "focusin"]) {
  on(type, "body", (_, { target, pointerType }) => {
    const named = pointerType !== "touch" && (type !== "focusin" || target.matches(":focus-visible")) && target.closest("[data-highlights]");
    highlight(named ? Number(named.dataset.highlights) : null);
  });
}
on("input", "#from, #to", (input) => input.dataset.isEdited = "");
on("focusout", "#from, #to", (input) => delete input.dataset.isEdited);
on("change", "#from, #to", (input) => {
  const [first, last] = wholeSpan();
  const typed = (id, otherwise) => Number.isFinite($(id).valueAsNumber) ? $(id).valueAsNumber : otherwise;
  const from = typed("from", first), to = typed("to", last);
  // The other end gives way, since it may be about to be typed.
  zoomTo(...from < to ? [from, to] : input.id === "from" ? [from, last] : [first, to]);
});
$("earlier").onclick = () => moveBy(-0.5);
$("later").onclick = () => moveBy(0.5);
$("zoom-in").onclick = () => widenBy(0.5);
$("zoom-out").onclick = () => widenBy(2);
$("all-steps").onclick = () => zoomTo(...wholeSpan());
$("smoothing").onchange = () => {
  view.smoothing = Number($("smoothing").value);
  viewChanged();
};

// One drag for mouse and finger. A finger that moves up or down scrolls, and cancels it.
on("pointerdown", ".chart.zooms", (chart, down) => {
  if (down.button || !down.isPrimary || !chart.layout) return;
  down.preventDefault();
  chart.setPointerCapture(down.pointerId);
  const box = chart.getBoundingClientRect(), { margin, xaxis: { range: [first, last] } } = chart.layout;
  const width = box.width - margin.l - margin.r;
  const place = (event) => Math.min(Math.max(event.clientX - box.left - margin.l, 0), width);
  const ends = (event) => [place(down), place(event)].sort((a, b) => a - b);
  const selection = chart.appendChild(make("div", { class: "selection" })), dragging = new AbortController();
  const listen = (type, handle) => chart.addEventListener(type, handle, { signal: dragging.signal });
  listen("pointermove", (event) => {
    const [left, right] = ends(event);
    Object.assign(selection.style, { left: `${margin.l + left}px`, width: `${right - left}px` });
  });
  listen("pointerup", (event) => {
    const [left, right] = ends(event);
    if (right - left > 6) zoomTo(...[left, right].map((x) => first + (last - first) * x / width));
  });
  listen("lostpointercapture", () => {
    selection.remove();
    dragging.abort();
  });
});
on("dblclick", ".chart.zooms", () => zoomTo(...wholeSpan()));

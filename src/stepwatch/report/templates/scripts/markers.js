// The markers above the curves. They are links, so that clicks, touch and keys all work on them.
const MARKERS = {
  incident: { name: "Incident", symbol: "▼", tone: "failed" },
  broken: { name: "Not finite", symbol: "✕", tone: "failed" },
  restart: { name: "Restart", symbol: "◆", tone: "attention" },
  save: { name: "Checkpoint", symbol: "■", tone: "healthy" },
};
const MARKER_PX = 26;

// Values that are not finite get a marker of their own only where no incident tells of them.
function brokenMarkers() {
  const lines = ["loss", "norm"].flatMap((id) => data.lines[id] ?? []);
  const isTold = (run, step) => data.markers.some((each) => each.run === run && each.step <= step && step <= each.last);
  const markers = lines.flatMap(({ run, name, broken }) => broken.filter((step) => !isTold(run, step))
    .map((step) => ({ type: "broken", run, step, text: `${name} is not finite` })));
  return [...Map.groupBy(markers, ({ run, step }) => `${run} ${step}`).values()].map(([first]) => first);
}

function describeMarker({ run, step, text }) {
  return `${data.runs.length > 1 ? `${data.runs[run].name}, step` : "Step"} ${count(step)}: ${text}`;
}

const toneOf = ({ run, type }) => `var(--${data.runs.length > 1 ? runColor(run) : MARKERS[type].tone})`;

function markerLink(marker, attributes, ...content) {
  const zoom = marker.to ? null : `${marker.step - 50} ${marker.step + 50}`;
  return make("a", { href: `#${marker.to ?? "curves"}`, "data-zoom": zoom, ...attributes }, ...content);
}

function clusterElement(members, left, isOnTheRight) {
  const [first] = members, id = `marker-${first.to ?? `${first.run}-${first.step}`}`;
  if (members.length === 1) {
    const label = describeMarker(first), style = `left: ${left}px; color: ${toneOf(first)}`;
    return markerLink(first, { id, class: "marker", style, title: label, "aria-label": label }, MARKERS[first.type].symbol);
  }
  const label = `${members.length} events from step ${count(first.step)} on`;
  const linked = members.filter((each) => each.to), others = members.filter((each) => !each.to).slice(0, 5);
  const links = [...linked, ...others].map((each) => markerLink(each, {},
    make("span", { style: `color: ${toneOf(each)}` }, MARKERS[each.type].symbol), ` ${describeMarker(each)}`));
  if (links.length < members.length) {
    const last = members.at(-1).step;
    links.push(make("a", { href: "#curves", "data-zoom": `${first.step - 1} ${last + 1}` }, `Zoom in for ${members.length - links.length} more`));
  }
  return make("details", { id: `${id}-and-more`, class: "marker", name: "markers", style: `left: ${left}px` },
    make("summary", { title: label, "aria-label": label }, `${members.length}`),
    make("div", { class: isOnTheRight ? "menu leftwards" : "menu" }, ...links));
}

function drawMarkers() {
  const [first, last] = axisRange(), width = $("markers").clientWidth - MARGIN.l - MARGIN.r;
  const leftOf = (step) => MARGIN.l + width * (step - first) / (last - first);
  const shown = [...data.markers, ...brokenMarkers()]
    .filter((each) => isShown(each.run) && first <= each.step && each.step <= last).sort((a, b) => a.step - b.step);
  const clusters = [], saves = [];
  for (const marker of shown) {
    const left = leftOf(marker.step);
    if (marker.type === "save") saves.push(make("span", { class: "save", style: `left: ${left}px; background: ${toneOf(marker)}`, title: describeMarker(marker) }));
    else if (left - clusters.at(-1)?.left < MARKER_PX) clusters.at(-1).members.push(marker);
    else clusters.push({ left, members: [marker] });
  }
  patch($("markers"), [...clusters.map(({ members, left }) => clusterElement(members, left, left > MARGIN.l + width / 2)), ...saves]);
  const kinds = Object.entries(MARKERS).filter(([type]) => shown.some((each) => each.type === type));
  patch($("marker-legend"), kinds.map(([, { name, symbol, tone }]) =>
    make("span", {}, make("span", { style: `color: var(--${data.runs.length > 1 ? "quiet" : tone})` }, symbol), ` ${name}`)));
}

on("keydown", "details.marker[open]", (cluster, event) => {
  if (event.key !== "Escape") return;
  cluster.open = false;
  cluster.firstChild.focus();
});
on("click", "body", (_, { target }) => {
  if (!target.closest("details.marker, [data-back]")) all("details.marker[open]").forEach((each) => each.open = false);
});
on("click", "details.marker a", (link) => link.closest("details").open = false);

// Draws the gradient norms by layer and step.
const LETTER_PX = 6.1;

// Shortens names to fit, as long as they stay distinct. If that fails, it numbers them.
function distinctLabels(names, room) {
  const fits = (labels) => labels.every((each) => each.length <= room);
  const areDistinct = (labels) => new Set(labels).size === labels.length;
  if (fits(names)) return names;
  let parts = names.map((name) => name.split("."));
  while (parts.every((each) => each.length > 1 && each[0] === parts[0][0])) parts = parts.map((each) => each.slice(1));
  for (const letters of [99, 8, 6, 4, 3, 2, 1]) {
    const labels = parts.map((each) => each.join(".").replace(/[A-Za-z]+/g, (word) => word.slice(0, letters)));
    if (fits(labels) && areDistinct(labels)) return labels;
  }
  return names.map((name, index) => `${index + 1} …${name.slice(`${names.length}`.length + 2 - room)}`);
}

// A cell reaches halfway to the next one.
function edgesOf({ from, to }) {
  const inner = from.slice(1).map((step, index) => (to[index] + step) / 2);
  return from.length ? [from[0] - 0.5, ...inner, to.at(-1) + 0.5] : [];
}

function drawHeatMap(figure, chart, heat) {
  const element = figure.querySelector(".chart"), span = shownSpan();
  const isWithin = heat.from.map((from, column) => overlaps({ from, to: heat.to[column] }, span));
  const fitted = isWithin.includes(true) ? isWithin : isWithin.map(() => true);
  const logs = heat.z.flatMap((row) => row.filter((value, column) => value !== null && fitted[column])).sort((a, b) => a - b);
  // A few gradients near zero would otherwise use up the colours.
  const zmin = logs[Math.floor(logs.length * 0.02)] ?? 0, zmax = Math.max(logs.at(-1) ?? 0, zmin + 0.1);
  const norm = (power) => power === null ? "" : Number((10 ** power).toPrecision(2)).toExponential().replace("e+0", "");
  const ticks = [0.02, 0.5, 0.98].map((share) => zmin + share * (zmax - zmin));
  const rows = heat.y.map((_, index) => index);
  const steps = heat.from.map((from, column) => from === heat.to[column] ? `step ${count(from)}` : `steps ${count(from)} to ${count(heat.to[column])}`);
  const shared = { type: "heatmap", x: edgesOf(heat), y: rows };
  const traces = [{
    ...shared, z: heat.z, zmin, zmax, colorscale: "Viridis", hoverongaps: false, hovertemplate: "%{text}<extra></extra>",
    text: heat.z.map((row, index) => row.map((value, column) => `${plain(heat.y[index], 120)}<br>${steps[column]}: ${norm(value)}`)),
    colorbar: { thickness: 8, outlinewidth: 0, xpad: 2, x: 1.005, tickvals: ticks, ticktext: ticks.map(norm), tickfont: { size: 10, color: color("quiet") } },
  }];
  if (heat.broken) {
    traces.push({ ...shared, z: heat.broken, zmin: 0, zmax: 1, showscale: false, hoverinfo: "skip", colorscale: [[0, "#ef4444"], [1, "#ef4444"]] });
  }
  const height = Math.min(620, Math.max(140, 13 * rows.length + 40));
  element.style.height = `${height}px`;
  const labels = distinctLabels(heat.y, Math.min(48, Math.floor(0.4 * element.clientWidth / LETTER_PX)));
  const labelled = rows.filter((row) => row % Math.ceil(12 * rows.length / (height - 30)) === 0);
  const widest = heat.from.reduce((most, from, column) => Math.max(most, heat.to[column] - from + 1), 1);
  const pooled = [widest > 1 && `up to ${count(widest)} steps`, heat.is_grouped && "its parameters"].filter(Boolean);
  caption(figure, [], [pooled.length && `Each cell shows the highest norm over ${pooled.join(" and ")}.`, heat.broken && "Red marks a NaN or Inf."]);
  const margin = { ...MARGIN, l: 8 + LETTER_PX * Math.max(...labels.map((each) => each.length)), r: 52 };
  return plot(element, heat.from.length ? traces : [], {
    margin, xaxis: stepAxis(span, { showgrid: false, nticks: Math.max(3, Math.floor((element.clientWidth - margin.l) / 85)) }),
    yaxis: axis({
      range: [rows.length - 0.5, -0.5], showgrid: false, ticks: "", tickvals: labelled, ticktext: labelled.map((row) => plain(labels[row])),
      tickfont: { size: 10, family: "ui-monospace, Menlo, Consolas, monospace", color: color("quiet") },
    }),
  });
}

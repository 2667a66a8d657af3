// Draws a chart of lines. A point is a bucket of one step, so exact and thinned lines share all code.
function bucketsOf(line) {
  const { from = line.x, to = line.x, low = line.y, high = line.y, mean = line.y, broken } = line;
  let passed = 0;
  return from.map((_, i) => {
    const before = passed;
    while (broken[passed] < from[i]) passed++;
    const pitches = [from[i - 1] - from[i - 2], from[i + 1] - from[i]].filter(Number.isFinite);
    const wasUnlogged = pitches.length > 1 && from[i] - to[i - 1] > 10 * Math.max(...pitches);
    const followsGap = wasUnlogged || (passed > before && broken[passed - 1] > to[i - 1]);
    return { from: from[i], to: to[i], low: low[i], high: high[i], mean: mean[i], followsGap };
  });
}

// With a jump or a spike in a bucket, its mean is a level that the run never had.
function hasTrueMean(bucket, index, buckets) {
  const beside = [buckets[index - 1], buckets[index + 1]].filter(Boolean);
  const isCalm = (other) => bucket.high - bucket.low <= 3 * (other.high - other.low);
  return beside.every(isCalm) || beside.some((other) => other.low <= bucket.mean && bucket.mean <= other.high);
}

// A median, since a mean would spread one spike into a plateau. So would a bucket that holds one.
function smoothed(given, steps) {
  const buckets = [], sorted = [];
  let followsGap = false;
  given.forEach((bucket, i) => {
    followsGap ||= bucket.followsGap;
    if (!hasTrueMean(bucket, i, given)) return;
    buckets.push({ ...bucket, followsGap });
    followsGap = false;
  });
  let first = 0;
  return buckets.map((bucket) => {
    sorted.splice(sorted.findLastIndex((each) => each < bucket.mean) + 1, 0, bucket.mean);
    while (buckets[first].to <= bucket.to - steps) sorted.splice(sorted.indexOf(buckets[first++].mean), 1);
    const median = sorted[(sorted.length - 1) >> 1] / 2 + sorted[sorted.length >> 1] / 2;
    return { ...bucket, from: bucket.to, mean: median };
  });
}

const overlaps = (bucket, [first, last]) => bucket.to >= first && bucket.from <= last;

// Splits into stretches that may be joined, in the span and one bucket beyond each of its ends.
function stretchesOf(buckets, span, isDrawn) {
  const stretches = [[]];
  buckets.forEach((bucket, i) => {
    if (!overlaps({ from: (buckets[i - 1] ?? bucket).to, to: (buckets[i + 1] ?? bucket).from }, span) && !overlaps(bucket, span)) return;
    const draws = isDrawn(bucket, i, buckets);
    if (bucket.followsGap || !draws) stretches.push([]);
    if (draws) stretches.at(-1).push(bucket);
  });
  return stretches.filter((each) => each.length);
}

function path(stretches, outline) {
  const points = stretches.flatMap((each) => [...outline(each), [null, null]]).slice(0, -1);
  return { x: points.map(([x]) => x), y: points.map(([, y]) => y) };
}

const level = (stretch, valueOf) => stretch.flatMap((bucket) =>
  (bucket.from === bucket.to ? [bucket.to] : [bucket.from, bucket.to]).map((step) => [step, valueOf(bucket)]));

function tracesOf({ buckets, label, tint, dash, run }, { span, floor, smoothing }) {
  const strength = view.highlighted === null || view.highlighted === run ? 1 : 0.1;
  const style = { color: color(tint), width: view.highlighted === run ? 2.5 : 1.5, dash, simplify: false };
  const trace = (role, more) => ({ mode: "lines", line: style, opacity: strength, hoverinfo: "skip", meta: { role, run }, ...more });
  const means = (stretches) => path(stretches, (each) => level(each, (bucket) => bucket.mean));
  const isAbove = (bucket) => bucket.mean > floor.limit;
  const stretches = stretchesOf(buckets, span, (bucket) => bucket.high > floor.limit), shown = stretches.flat();
  // The bands of many runs would cover each other's lines.
  const crowd = view.highlighted === run ? 1 : Math.max(1, (data.runs.length - view.hidden.size) / 4);
  const pale = { opacity: 0.3 * strength / Math.min(crowd, 4), line: { ...style, width: 1, dash: "solid" } };
  const traces = [];
  const name = label ? `${plain(label).replaceAll("%", "&#37;")}<br>` : "";
  if (shown.some((bucket) => bucket.from < bucket.to)) {
    const lowOf = (bucket) => bucket.low > floor.limit ? bucket.low : floor.value;
    const outline = (each) => [...level(each, (bucket) => bucket.high), ...level(each, lowOf).reverse(), [each[0].from, each[0].high]];
    traces.push(trace("band", { ...path(stretches, outline), ...pale, fill: "toself", fillcolor: style.color }));
    if (!smoothing) traces.push(trace("mean", means(stretchesOf(buckets, span, (...at) => isAbove(at[0]) && hasTrueMean(...at)))));
    const twice = shown.flatMap((bucket) => [bucket, bucket]);
    traces.push(trace("hover", {
      x: twice.map((bucket) => (bucket.from + bucket.to) / 2), y: twice.map((bucket, i) => i % 2 ? bucket.mean : bucket.high),
      customdata: twice, line: { width: 0, color: style.color }, hoverinfo: undefined,
      hovertemplate: `${name}steps %{customdata.from:,d} to %{customdata.to:,d}<br>from %{customdata.low:.5~g} to %{customdata.high:.5~g}, mean %{customdata.mean:.5~g}<extra></extra>`,
    }));
  } else {
    const hover = { hoverinfo: undefined, hovertemplate: `${name}step %{x:,d}: %{y:.6~g}<extra></extra>` };
    traces.push(trace("values", { ...means(stretches), ...hover, ...smoothing ? pale : {} }));
  }
  const dots = shown.length < 30 ? shown : stretches.filter((each) => each.length === 1).flat();
  const single = dots.filter((bucket) => bucket.from === bucket.to);
  if (single.length) traces.push(trace("dots", { ...means([single]), mode: "markers", marker: { size: 5, color: style.color } }));
  if (smoothing) traces.push(trace("smoothed", means(stretchesOf(smoothed(buckets, smoothing), span, isAbove))));
  return traces;
}

function valueRange(lines, span, isLog) {
  const within = lines.flatMap((line) => line.buckets.filter((bucket) => overlaps(bucket, span)));
  const fitted = within.length ? within : lines.flatMap((line) => stretchesOf(line.buckets, span, () => true).flat());
  const values = fitted.flatMap((bucket) => [bucket.low, bucket.mean, bucket.high]);
  const scaled = isLog ? values.filter((value) => value > 0).map(Math.log10) : values;
  if (!scaled.length) return [0, 1];
  const low = scaled.reduce((a, b) => Math.min(a, b)), high = scaled.reduce((a, b) => Math.max(a, b));
  if (low < high) return [low - (high / 20 - low / 20), high + (high / 20 - low / 20)];
  // A range of ±1 around a constant would make a learning rate look like 0.
  return isLog ? [low - 0.5, low + 0.5] : low ? [Math.min(0, 1.25 * low), Math.max(0, 1.25 * low)] : [-1, 1];
}

function suitsLog(title, lines) {
  const sorted = lines.map((line) => line.buckets.map((bucket) => bucket.high).sort((a, b) => a - b)).filter((each) => each.length);
  const highest = Math.max(...sorted.map((each) => each.at(-1)));
  // A rate starts or ends near 0, so it goes by its usual value.
  const lowest = Math.min(...sorted.map((each) => each[title === "Learning rate" ? each.length >> 1 : 0]));
  return lowest > 0 && highest / lowest > ({ Loss: 100, "Gradient norm": 30, "Learning rate": 30 }[title] ?? Infinity);
}

function styledLines(chart, lines) {
  const byRun = data.runs.length > 1 && chart.run === null;
  const names = [...new Set(lines.map((line) => line.name))];
  return lines.filter((line) => isShown(line.run)).map((line) => {
    const place = names.indexOf(line.name), isRank = line.name.startsWith("rank ");
    const dash = isRank ? 0 : place + (byRun ? Math.floor(line.run / COLORS) : 0);
    return {
      ...line, buckets: bucketsOf(line), tint: runColor(byRun ? line.run : place), dash: DASHES[dash % DASHES.length],
      label: [byRun && data.runs[line.run].name, names.length > 1 && line.name].filter(Boolean).join(", "),
      key: names.length > 1 && { name: line.name, tint: byRun ? "quiet" : runColor(place), dash: (isRank ? 0 : place) % DASHES.length },
    };
  });
}

function unitOf(key) {
  if (key.endsWith("_bytes")) return { exponentformat: "SI", ticksuffix: "B" };
  if (/(mfu|sparsity|share)$|^sparsity\//.test(key)) return { tickformat: ".1~%" };
  return key.endsWith("_per_s") ? { exponentformat: "SI" } : key.endsWith("_s") ? { ticksuffix: " s" } : {};
}

function shapesOf(chart, span) {
  const behind = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  const rule = (step, tint) => ({ ...behind, type: "line", x0: step, x1: step, opacity: 0.5, line: { width: 1, dash: "dot", color: color(tint) } });
  if (chart.span) return [rule(chart.step, "failed")];
  if (chart.section !== "main") return [];
  const tint = (run, alone) => data.runs.length > 1 ? runColor(run) : alone;
  const ruled = data.markers.filter((each) => each.to && isShown(each.run) && overlaps({ from: each.step, to: each.step }, span));
  return [
    ...ruled.length > 60 ? [] : ruled.map((each) => rule(each.step, tint(each.run, MARKERS[each.type].tone))),
    ...data.runs.flatMap((run, index) => (isShown(index) ? run.undone : []).map(([x0, x1]) => ({
      ...behind, type: "rect", x0, x1, opacity: 0.1, line: { width: 0 }, fillcolor: color(tint(index, "attention")),
    }))),
  ];
}

function drawLines(figure, chart, given) {
  const lines = styledLines(chart, given), span = chart.span ?? shownSpan();
  const box = figure.querySelector(".log"), element = figure.querySelector(".chart");
  if (!("isChosen" in box.dataset) && (chart.span || !view.span || !element.layout)) box.checked ||= suitsLog(chart.title, lines);
  const range = valueRange(lines, span, box.checked);
  const floor = { limit: box.checked ? 0 : -Infinity, value: 10 ** range[0] };
  const smoothing = chart.span || chart.id === "rate" ? 0 : view.smoothing;
  const traces = lines.flatMap((line) => tracesOf(line, { span, floor, smoothing }));
  const broken = lines.flatMap((line) => line.broken).filter((step) => overlaps({ from: step, to: step }, span));
  if (broken.length) {
    traces.push({
      x: broken, y: broken.map(() => 0.96), yaxis: "y2", mode: "markers", meta: { role: "broken" },
      marker: { symbol: "x", size: 6, color: color("failed") }, hovertemplate: "not finite at step %{x:,d}<extra></extra>",
    });
  }
  const within = lines.flatMap((line) => line.buckets.filter((bucket) => overlaps(bucket, span)));
  const widest = within.reduce((most, bucket) => Math.max(most, bucket.to - bucket.from + 1), 1);
  const hidden = within.filter((bucket) => bucket.low <= floor.limit).length;
  const keys = new Map(lines.filter((line) => line.key).map((line) => [line.name, line.key]));
  caption(figure, [...keys.values()], [
    hidden && `The log scale hides ${widest > 1 ? "at least " : ""}${count(hidden)} value${hidden > 1 ? "s" : ""} of 0 or less.`,
    widest > 1 && `Range ${smoothing ? "" : "and mean "}of up to ${count(widest)} steps.`,
    smoothing && (widest > 1 ? `The bold line is the median of their means over ${count(Math.max(smoothing, widest))} steps.`
      : `The bold line is the median of ${count(smoothing)} steps.`),
    !within.length && !broken.length && "No value in these steps.",
  ]);
  const isFine = !box.checked && range[1] - range[0] < Math.abs(range[0]) / 1000;
  return plot(element, traces, {
    xaxis: stepAxis(span, { nticks: Math.max(3, Math.floor(element.clientWidth / 85)) }), shapes: shapesOf(chart, span),
    yaxis: axis({
      range, type: box.checked ? "log" : "linear", nticks: 5, minorloglabels: "complete", ...unitOf(chart.title),
      ...isFine ? { tickfont: { size: 8, color: color("quiet") } } : {},
    }),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  });
}

"use strict";
(() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const style = getComputedStyle(document.body);
  const color = (name) => style.getPropertyValue(`--${name}`).trim();
  const runColor = (index) => color(`run-${index % 8}`);
  const isNarrow = window.innerWidth < 720;
  const isSeveral = data.names.length > 1;

  // Plotly interprets HTML tags and entities in all text, so escape them.
  const plain = (text, most = 60) =>
    (text.length > most ? `…${text.slice(1 - most)}` : text)
      .replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  const axis = (more) => ({
    gridcolor: color("line"), linecolor: color("line"), zeroline: false, automargin: true,
    tickfont: { size: 11, color: color("quiet") }, exponentformat: "e", ...more,
  });
  const stepAxis = (more) => axis({ exponentformat: "SI", hoverformat: ",d", ...more });

  const draw = (element, traces, layout) =>
    Plotly.newPlot(element, traces, {
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false,
      font: { family: style.fontFamily, size: 12, color: color("ink") },
      margin: { l: 8, r: 8, t: 8, b: 8 }, hoverlabel: { namelength: -1 },
      // On a phone, a drag must scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      ...layout,
    }, { responsive: true, displayModeBar: false, showTips: false });

  function lineTraces(line, name, tint, more = {}) {
    const shared = { name: plain(name), legendgroup: name, showlegend: false, ...more };
    const style = { color: tint, width: 1.5, ...more.line };
    const mode = line.x.length < 30 ? "lines+markers" : "lines";
    const own = { ...shared, x: line.x, y: line.y, mode, line: style, marker: { size: 5, color: tint } };
    if (!line.mean) return [own];
    return [
      { ...own, opacity: 0.3, line: { ...style, width: 1 }, showlegend: false },
      { ...shared, ...line.mean, mode: "lines", line: style, hoverinfo: "skip" },
    ];
  }

  const spread = (lines) => {
    const values = lines.flatMap((line) => line.y).filter((value) => value !== null);
    const lowest = values.reduce((a, b) => Math.min(a, b), Infinity);
    return lowest > 0 ? values.reduce((a, b) => Math.max(a, b), 0) / lowest : 0;
  };

  // Plotly gives a constant the range of ±1 around it, in which a learning rate looks like 0.
  function rangeIfFlat(lines) {
    const values = new Set(lines.flatMap((line) => line.y).filter((value) => value !== null));
    const [value] = values;
    return values.size === 1 && value ? { range: [Math.min(0, 1.25 * value), Math.max(0, 1.25 * value)] } : {};
  }

  const MARKS = {
    incident: { name: "Incident", symbol: "triangle-down", tone: "failed", size: 11, lane: 2 },
    restart: { name: "Restart", symbol: "diamond", tone: "attention", size: 9, lane: 1 },
    broken: { name: "Not finite", symbol: "x", tone: "ink", size: 7, lane: 1 },
    save: { name: "Checkpoint", symbol: "square", tone: "healthy", size: 6, lane: 0 },
  };

  function markTraces(marks) {
    return Object.entries(MARKS).map(([type, kind]) => {
      const own = marks.filter((mark) => mark.type === type);
      return {
        x: own.map((mark) => mark.step), y: own.map(() => kind.lane), yaxis: "y9",
        text: own.map((mark) => plain(isSeveral ? `${data.names[mark.run]}: ${mark.text}` : mark.text, 120)),
        customdata: own.map((mark) => mark.anchor ?? ""),
        name: kind.name, mode: "markers", showlegend: true, cliponaxis: false,
        hovertemplate: "%{text}<br>step %{x:,d}<extra></extra>",
        marker: {
          symbol: kind.symbol, size: kind.size,
          color: isSeveral ? own.map((mark) => runColor(mark.run)) : color(kind.tone),
        },
      };
    }).filter((trace) => trace.x.length);
  }

  function drawMain(element) {
    const marks = [...data.marks];
    const heights = data.main.map((panel) => ({ Loss: 230, "Learning rate": 90 })[panel.title] ?? 140);
    for (const panel of data.main) {
      for (const line of panel.lines) {
        marks.push(...line.broken.map((step) => ({ type: "broken", run: line.run, step, text: `${line.key} is not finite` })));
      }
    }
    const lanes = marks.length ? 44 : 0, gap = 30;
    const total = lanes + heights.reduce((sum, height) => sum + height + gap, 0);
    const traces = [];
    const layout = {
      height: total + (isNarrow ? 110 : 80), showlegend: true, annotations: [], hovermode: "closest",
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
      xaxis: stepAxis({ anchor: "free", position: 0, title: { text: "step", standoff: 4, font: { size: 11, color: color("quiet") } } }),
      yaxis9: { domain: [1 - Math.max(lanes, 1) / total, 1], range: [-0.6, 2.6], visible: false, fixedrange: true },
      shapes: marks.filter((mark) => mark.type === "incident" || mark.type === "restart").slice(-60).map((mark) => ({
        type: "line", x0: mark.step, x1: mark.step, yref: "paper", y0: 0, y1: 1 - lanes / total, layer: "below", opacity: 0.4,
        line: { width: 1, dash: "dot", color: isSeveral ? runColor(mark.run) : color(MARKS[mark.type].tone) },
      })),
    };
    layout.shapes.push(...data.undone.map(([run, x0, x1]) => ({
      type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1 - lanes / total, layer: "below", opacity: 0.1,
      line: { width: 0 }, fillcolor: isSeveral ? runColor(run) : color("attention"),
    })));
    let top = total - lanes;
    data.main.forEach((panel, index) => {
      const id = index ? index + 1 : "";
      top -= gap;
      const isLogarithmic = spread(panel.lines) > (panel.title === "Gradient norm" ? 30 : 100) && panel.title !== "Learning rate";
      layout[`yaxis${id}`] = axis({
        domain: [(top - heights[index]) / total, top / total], type: isLogarithmic ? "log" : "linear",
        nticks: 5, minorloglabels: "complete", hoverformat: ".5~g", ...rangeIfFlat(panel.lines),
      });
      layout.annotations.push({
        text: `<b>${panel.title}</b>`, xref: "paper", yref: "paper", x: 0, y: top / total,
        xanchor: "left", yanchor: "bottom", showarrow: false,
      });
      top -= heights[index];
      for (const line of panel.lines) {
        const isEvaluation = line.key.startsWith("eval/");
        const name = isSeveral ? data.names[line.run] + (isEvaluation ? ", evaluation" : "") : line.key;
        const tint = runColor(isEvaluation && !isSeveral ? 1 : line.run);
        const showlegend = !index && (isSeveral ? !isEvaluation : panel.lines.length > 1);
        const more = { yaxis: `y${id}`, showlegend, line: isEvaluation ? { dash: "dot" } : {} };
        traces.push(...lineTraces(line, name, tint, isSeveral ? { ...more, legendgroup: `${line.run}` } : more));
      }
    });
    const toggle = document.getElementById("logarithmic");
    toggle.checked = layout.yaxis.type === "log";
    toggle.parentElement.hidden = data.main[0].title !== "Loss";
    toggle.onchange = () => Plotly.relayout(element, { "yaxis.type": toggle.checked ? "log" : "linear", "yaxis.autorange": true });
    return draw(element, [...traces, ...markTraces(marks)], layout).then(() =>
      element.on("plotly_click", ({ points: [point] }) => {
        if (point.customdata) location.hash = point.customdata;
      }));
  }

  function drawHeat(element, heat) {
    const logs = heat.z.flat().filter((value) => value !== null).sort((a, b) => a - b);
    // A few gradients near zero would otherwise use up the colours.
    const zmin = logs[Math.floor(logs.length * 0.02)] ?? 0, zmax = Math.max(logs.at(-1) ?? 0, zmin + 0.1);
    const powers = [];
    const stride = zmax - zmin < 2 ? 0.5 : Math.ceil((zmax - zmin) / 6);
    for (let power = Math.ceil(zmin / stride) * stride; power <= zmax; power += stride) powers.push(power);
    const show = (power) => Number((10 ** power).toPrecision(power % 1 ? 2 : 1)).toString();
    const rows = heat.y.map((_, index) => index);
    const shared = { type: "heatmap", x: heat.x, y: rows };
    const traces = [{
      ...shared, z: heat.z, zmin, zmax, colorscale: "Viridis", hoverongaps: false,
      text: heat.z.map((row, index) => row.map((value) => `${plain(heat.y[index], 120)}<br>norm ${value === null ? "" : (10 ** value).toPrecision(2)}`)),
      hovertemplate: "%{text}<br>step %{x:,d}<extra></extra>",
      colorbar: { thickness: 10, outlinewidth: 0, tickvals: powers, ticktext: powers.map(show), tickfont: { size: 11, color: color("quiet") } },
    }];
    if (heat.broken) {
      traces.push({ ...shared, z: heat.broken, zmin: 0, zmax: 1, showscale: false, hoverinfo: "skip", colorscale: [[0, "#ef4444"], [1, "#ef4444"]] });
    }
    const height = Math.min(620, Math.max(140, 13 * rows.length + 40));
    const labelled = rows.filter((row) => row % Math.ceil(12 * rows.length / (height - 30)) === 0);
    return draw(element, traces, {
      height, xaxis: stepAxis({ showgrid: false }),
      yaxis: axis({
        autorange: "reversed", showgrid: false, ticks: "", tickvals: labelled, tickfont: { size: 10, color: color("quiet") },
        ticktext: labelled.map((row) => plain(heat.y[row], isNarrow ? 16 : 48)),
      }),
    });
  }

  function drawSmall(element, chart) {
    const traces = chart.lines.flatMap((line) => "rank" in line
      ? lineTraces(line, `rank ${line.rank}`, runColor(line.rank), { showlegend: chart.lines.length <= 8 })
      : lineTraces(line, data.names[line.run], runColor(line.run)));
    const unit = chart.key.endsWith("_bytes") ? { exponentformat: "SI", ticksuffix: "B" }
      : /(mfu|sparsity|share)$|^sparsity\//.test(chart.key) ? { tickformat: ".1~%" }
      : chart.key.endsWith("_per_s") ? { exponentformat: "SI" }
      : chart.key.endsWith("_s") ? { ticksuffix: " s" } : {};
    const broken = chart.lines.flatMap((line) => line.broken);
    if (broken.length) {
      traces.push({
        x: broken, y: broken.map(() => 0.96), yaxis: "y2", mode: "markers", showlegend: false,
        marker: { symbol: "x", size: 6, color: color("failed") }, hovertemplate: "not finite at step %{x:,d}<extra></extra>",
      });
    }
    return draw(element, traces, {
      showlegend: "rank" in chart.lines[0], legend: { orientation: "h", y: 1, yanchor: "bottom", font: { size: 10 } },
      xaxis: stepAxis({ nticks: 6 }), yaxis: axis({ nticks: 5, hoverformat: ".5~g", ...unit, ...rangeIfFlat(chart.lines) }),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    });
  }

  function drawAny(element) {
    const { heat, section, chart } = element.dataset;
    const drawing = element.id === "main" ? drawMain(element)
      : heat ? drawHeat(element, data.heat[heat]) : drawSmall(element, data.sections[section][chart]);
    drawing.then(() => element.classList.add("drawn"));
  }

  // Hundreds of small charts would take seconds, so each waits until it is about to be seen.
  const waiting = new Set(document.querySelectorAll(".chart.small"));
  const reveal = (element) => waiting.delete(element) && drawAny(element);
  const watcher = new IntersectionObserver(
    (entries) => entries.forEach((entry) => entry.isIntersecting && reveal(entry.target)), { rootMargin: "800px" });
  document.querySelectorAll(".chart:not(.small)").forEach(drawAny);
  waiting.forEach((element) => watcher.observe(element));
  addEventListener("beforeprint", () => document.querySelectorAll("[open] .chart.small").forEach(reveal));
})();

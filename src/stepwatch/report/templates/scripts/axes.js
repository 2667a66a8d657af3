// The look that all charts share. Colours are read at each drawing, since the theme may change.
const MARGIN = { l: 58, r: 12, t: 6, b: 24, autoexpand: false };
const COLORS = 20;
const DASHES = ["solid", "dot", "dash"];
const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const runColor = (index) => `run-${index % COLORS}`;

// Plotly interprets HTML tags and entities in all text.
const plain = (text, most = 80) =>
  (text.length > most ? `…${text.slice(1 - most)}` : text)
    .replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const axis = (more) => ({
  gridcolor: color("line"), linecolor: color("line"), zeroline: false, fixedrange: true,
  tickfont: { size: 11, color: color("quiet") }, exponentformat: "e", ...more,
});

function stepAxis(span, more) {
  const [first, last] = span, isWide = last - first > 20000 && last < 20 * (last - first);
  return axis({
    range: axisRange(span), tickangle: 0, ...isWide ? { exponentformat: "SI" } : { tickformat: ",d" },
    ...last - first < 6 ? { dtick: 1 } : {}, ...more,
  });
}

const plot = (element, traces, layout) =>
  Plotly.react(element, traces, {
    width: element.clientWidth, height: element.clientHeight, margin: { ...MARGIN },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false,
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: color("ink") },
    hovermode: "closest", hoverlabel: { bgcolor: color("card"), font: { color: color("ink") } },
    dragmode: false, ...layout,
  }, { displayModeBar: false, showTips: false, doubleClick: false });

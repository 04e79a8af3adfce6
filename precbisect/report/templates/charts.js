// The two charts. Plotly reads markup and templates in its labels, so it is never given a name.

const charts = [...document.querySelectorAll(".chart")];
const tooltip = document.getElementById("tooltip");
const darkTheme = matchMedia("(prefers-color-scheme: dark)");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const padding = Math.max(0.5, layers.length / 100);
const wholeRange = [-padding, layers.length - 1 + padding];
const dotSize = layers.length > 2000 ? 3 : layers.length > 100 ? 4.5 : 8;

// A log axis has no place for zero, infinity or NaN, so this one is linear in the exponent and has lanes
// for them at its ends. Values past `floor` and `ceiling` sit on the edge, lest one 3e38 flatten the rest.
function logScale(keys, { least, most, floor, ceiling }) {
  const values = keys.flatMap((key) => layers.map((layer) => layer[key]));
  const exponents = values.filter((value) => value > 0 && value < Infinity).map(Math.log10);
  const lowest = Math.floor(exponents.reduce((a, b) => Math.min(a, b), least));
  const highest = Math.ceil(exponents.reduce((a, b) => Math.max(a, b), most));
  const [low, high] = [Math.max(lowest, floor), Math.min(highest, ceiling)];
  const lane = (high - low) / 11;
  const lanes = new Map();
  if (values.includes(0)) lanes.set(0, { at: low - lane, label: "0" });
  if (values.some(isNonFinite)) {
    lanes.set(Infinity, { at: high + lane, label: "inf" }).set(NaN, { at: high + 2 * lane, label: "NaN" });
  }
  const step = Math.ceil((high - low) / 8);
  const ticks = [...lanes.values()];
  for (let at = Math.ceil(low / step) * step; at <= high; at += step) {
    const sign = at === high && highest > high ? "≥" : at === low && lowest < low ? "≤" : "";
    ticks.push({ at, label: sign + (at ? `1e${at}` : "1") });
  }
  const ends = [low, high, ...ticks.map((tick) => tick.at)];
  return {
    lane,
    lanes,
    ticks,
    range: [Math.min(...ends) - lane / 2, Math.max(...ends) + lane / 2],
    place: (value) => lanes.get(value)?.at ?? Math.min(high, Math.max(low, Math.log10(value))),
  };
}

// In a lane, `nudge` keeps one series from hiding another.
function dots(name, key, scale, { tone, nudge = 0, keep = () => true, ...options }) {
  const shown = layers.filter((layer) => layer[key] !== null && keep(layer));
  return {
    name,
    x: shown.map((layer) => layer.index),
    y: shown.map(({ [key]: value }) => scale.place(value) + (scale.lanes.has(value) ? nudge * scale.lane : 0)),
    mode: "markers",
    marker: { color: colour(tone), size: dotSize },
    hoverinfo: "none",
    ...options,
  };
}

function band(y0, y1, tone) {
  const fillcolor = colour(tone);
  return { type: "rect", xref: "paper", x0: 0, x1: 1, y0, y1, fillcolor, line: { width: 0 }, layer: "below" };
}

function label(text, tone, position) {
  return { text, font: { color: colour(tone), size: 12 }, showarrow: false, ...position };
}

function draw(chart, traces, scale, shapes = [], annotations = []) {
  for (const [value, { at }] of scale.lanes) {
    shapes.push(band(at - 0.45 * scale.lane, at + 0.45 * scale.lane, value === 0 ? "wash" : "bad-wash"));
  }
  if (firstBlowUp !== null) {
    const line = { color: colour("bad"), width: 1, dash: "3px,3px" };
    shapes.push({ type: "line", x0: firstBlowUp, x1: firstBlowUp, yref: "paper", y0: 0, y1: 1, line });
    const xanchor = firstBlowUp < layers.length / 2 ? "left" : "right";
    annotations.push(label("first blow-up", "bad", { x: firstBlowUp, xanchor, yref: "paper", y: 1, yanchor: "bottom" }));
  }
  const layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 50, r: 4, t: 22, b: 30 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: -0.17, yanchor: "top", itemsizing: "constant" },
    hovermode: "closest",
    hoverdistance: 40,
    dragmode: matchMedia("(pointer: coarse)").matches ? "pan" : "zoom",
    xaxis: {
      title: { text: "Layer, in execution order", font: { size: 12 }, standoff: 6 },
      range: [...wholeRange],
      minallowed: wholeRange[0],
      maxallowed: wholeRange[1],
      tickformat: ",d",
      dtick: layers.length < 12 ? 1 : undefined,
      showgrid: false,
      zeroline: false,
    },
    yaxis: {
      range: scale.range,
      tickvals: scale.ticks.map((tick) => tick.at),
      ticktext: scale.ticks.map((tick) => tick.label),
      ticklabelstandoff: 6,
      gridcolor: colour("grid"),
      zeroline: false,
      fixedrange: true,
    },
    shapes,
    annotations,
  };
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "reset" };
  return Plotly.react(chart, traces.filter((trace) => trace.x.length), layout, config);
}

function drawErrors(chart) {
  const scale = logScale(["error", "error_after", "local_error"], { least: -4, most: -1, floor: -9, ceiling: 3 });
  const pinned = layers.filter((layer) => layer.pinned);
  const rug = scale.range[0] - scale.lane / 3;
  if (pinned.length) scale.range[0] -= (2 * scale.lane) / 3;
  const traces = [
    dots("Plain FP16", "error", scale, { tone: "fp16", nudge: 0.18 }),
    dots("With the plan", "error_after", scale, { tone: "mixed", nudge: -0.18 }),
    dots("Local error", "local_error", scale, { tone: "muted", visible: "legendonly" }),
    {
      name: "Kept in FP32",
      x: pinned.map((layer) => layer.index),
      y: pinned.map(() => rug),
      mode: "markers",
      marker: { symbol: "line-ns", size: 7, line: { color: colour("ink"), width: 1 } },
      hoverinfo: "none",
    },
  ];
  return draw(chart, traces, scale);
}

function drawRanges(chart) {
  const scale = logScale(["max_abs", "min_abs"], { least: -9, most: 6, floor: -12, ceiling: 12 });
  const traces = [
    dots("Smallest", "min_abs", scale, { tone: "faint" }),
    dots("Largest", "max_abs", scale, { tone: "ink", keep: (layer) => !isOutOfRange(layer) }),
    dots("Largest, out of range", "max_abs", scale, { tone: "bad", keep: isOutOfRange }),
  ];
  const [top, normal, bottom] = [limits.largest, limits.normal, limits.subnormal].map(Math.log10);
  const edge = { xref: "paper", x: 1, xanchor: "right", bgcolor: colour("veil") };
  return draw(
    chart,
    traces,
    scale,
    [band(normal, top, "mixed-wash"), band(bottom, normal, "wash")],
    [
      label("overflows above 65,504", "ink", { ...edge, y: top, yanchor: "bottom" }),
      label("subnormal below 6.1e-5", "ink", { ...edge, y: normal, yanchor: "top" }),
      label("vanishes below 6.0e-8", "ink", { ...edge, y: bottom, yanchor: "top" }),
    ],
  );
}

function showTooltip(chart, point) {
  const layer = layers[point.x];
  const numbers = document.createElement("dl");
  for (const heading of document.querySelectorAll("#layers th")) {
    const { key } = heading.dataset;
    if (measures.includes(key)) numbers.append(element("dt", heading.textContent), element("dd", layer.text[key]));
  }
  const about = [`#${layer.index}`, layer.op_type, layer.pinned && "kept in FP32"].filter(Boolean).join(" · ");
  tooltip.replaceChildren(element("code", layer.name), element("small", about), numbers);
  tooltip.hidden = false;
  const frame = chart.getBoundingClientRect();
  const [x, y] = [frame.left + point.bbox.x1, frame.top + point.bbox.y1];
  const left = x + tooltip.offsetWidth + 12 < frame.right ? x + 12 : x - tooltip.offsetWidth - 16;
  tooltip.style.left = `${Math.max(4, left)}px`;
  tooltip.style.top = `${scrollY + Math.min(y + 12, frame.bottom - tooltip.offsetHeight)}px`;
}

// Both charts always show the same layers.
function zoomTo(range) {
  for (const chart of charts) {
    if (String(chart.layout.xaxis.range) !== String(range)) Plotly.relayout(chart, { "xaxis.range": [...range] });
  }
}

function zoomAround(centre, span) {
  const [start, end] = wholeRange;
  const width = Math.min(Math.max(span, 10), end - start);
  const from = Math.max(start, Math.min(centre - width / 2, end - width));
  zoomTo([from, from + width]);
}

function zoomBy(factor) {
  const [from, to] = charts[0].layout.xaxis.range;
  zoomAround((from + to) / 2, (to - from) * factor);
}

const zooms = {
  blowUp: () => zoomAround(firstBlowUp, 60),
  in: () => zoomBy(0.5),
  out: () => zoomBy(2),
  all: () => zoomTo(wholeRange),
};
const drawCharts = () => Promise.all([drawErrors(charts[0]), drawRanges(charts[1])]);

drawCharts().then(() => {
  for (const chart of charts) {
    chart.on("plotly_hover", ({ points }) => showTooltip(chart, points[0]));
    chart.on("plotly_unhover", () => (tooltip.hidden = true));
    chart.on("plotly_relayout", () => zoomTo(chart.layout.xaxis.range));
  }
  for (const button of document.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", zooms[button.dataset.zoom]);
  }
  darkTheme.addEventListener("change", drawCharts);
});

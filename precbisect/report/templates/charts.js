// The two charts. Plotly reads markup and templates in its labels, so it is never given a name.

const charts = [...document.querySelectorAll(".chart")];
const darkTheme = matchMedia("(prefers-color-scheme: dark)");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const padding = Math.max(0.5, layers.length / 100);
const wholeRange = [-padding, layers.length - 1 + padding];
const COLUMNS = 250;
// Both charts always show the same layers.
let inView = wholeRange;

// A log axis has no place for zero, infinity or NaN, so this one is linear in the exponent and has lanes
// for them at its ends. Values past `floor` and `ceiling` sit on the edge, lest one 3e38 flatten the rest.
function logScale(keys, { least, most, floor, ceiling, marks = [] }) {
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
  const ticks = [...lanes.values(), ...marks];
  for (let at = Math.ceil(low / step) * step; at <= high; at += step) {
    const sign = at === high && highest > high ? "≥" : at === low && lowest < low ? "≤" : "";
    const isClear = marks.every((mark) => Math.abs(mark.at - at) > step / 2);
    if (isClear) ticks.push({ at, label: sign + (at ? `1e${at}` : "1") });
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

// Tens of thousands of dots take seconds to draw. So each narrow column of the view keeps only its highest
// and lowest value and one of each lane: no outlier is lost, and zooming in brings back the rest.
function thinned(candidates, key, scale) {
  const [from, to] = inView;
  const kept = new Map();
  for (const layer of candidates) {
    if (layer[key] === null || layer.index < from || layer.index > to) continue;
    const column = to - from > 4 * COLUMNS ? Math.floor(((layer.index - from) / (to - from)) * COLUMNS) : layer.index;
    const offer = (slot, beats) => {
      const holder = kept.get(`${column} ${slot}`);
      if (!holder || beats(holder[key])) kept.set(`${column} ${slot}`, layer);
    };
    if (layer.index === marked) {
      offer("first", () => true);
    } else if (scale.lanes.has(layer[key])) {
      offer(layer[key], () => false);
    } else {
      offer("highest", (held) => layer[key] > held);
      offer("lowest", (held) => layer[key] < held);
    }
  }
  return [...new Set(kept.values())];
}

// Two series often coincide, so one can `grow` to show from behind, and be nudged apart in a lane.
function dots(name, key, scale, { tone, grow = 0, nudge = 0, keep = () => true, ...options }) {
  const drawn = thinned(layers.filter(keep), key, scale);
  const pixelsPerLayer = charts[0].clientWidth / (inView[1] - inView[0]);
  return {
    name,
    uid: tone,
    x: drawn.map((layer) => layer.index),
    y: drawn.map(({ [key]: value }) => scale.place(value) + (scale.lanes.has(value) ? nudge * scale.lane : 0)),
    mode: "markers",
    marker: { color: colour(tone), size: grow + Math.min(7, 2.5 + Math.sqrt(pixelsPerLayer) * 0.8) },
    hoverinfo: "none",
    ...options,
  };
}

function band(y0, y1, tone, name) {
  const look = { fillcolor: colour(tone), line: { width: 0 }, layer: "below" };
  return { type: "rect", xref: "paper", x0: 0, x1: 1, y0, y1, name, showlegend: Boolean(name), ...look };
}

function draw(chart, traces, scale, shapes = []) {
  const annotations = [];
  for (const [value, { at }] of scale.lanes) {
    shapes.push(band(at - 0.45 * scale.lane, at + 0.45 * scale.lane, value === 0 ? "wash" : "bad-wash"));
  }
  if (marked !== null && inView[0] <= marked && marked <= inView[1]) {
    const line = { color: colour("bad"), width: 1, dash: "3px,3px" };
    shapes.push({ type: "line", x0: marked, x1: marked, yref: "paper", y0: 0, y1: 1, line });
    annotations.push({
      text: markLabel,
      font: { color: colour("bad") },
      showarrow: false,
      x: marked,
      xanchor: marked < (inView[0] + inView[1]) / 2 ? "left" : "right",
      yref: "paper",
      y: 1,
      yanchor: "bottom",
    });
  }
  const layout = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 56, r: 4, t: 22, b: 30 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: -0.17, yanchor: "top", itemsizing: "constant", uirevision: "kept" },
    hovermode: "closest",
    hoverdistance: 40,
    // A finger on a chart must still scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      title: { text: "Layer, in execution order", font: { size: 12 }, standoff: 6 },
      range: [...inView],
      minallowed: wholeRange[0],
      maxallowed: wholeRange[1],
      dtick: inView[1] - inView[0] < 12 ? 1 : undefined,
      tickformat: ",d",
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
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };
  return Plotly.react(chart, traces.filter((trace) => trace.x.length), layout, config);
}

function drawErrors(chart) {
  const errors = measures.filter((key) => key.includes("error"));
  const scale = logScale(errors, { least: -4, most: -1, floor: -9, ceiling: 3 });
  const pinned = layers.filter((layer) => layer.pinned);
  const ticks = thinned(pinned, "pinned", scale);
  const rug = scale.range[0] - scale.lane / 3;
  if (pinned.length) scale.range[0] -= (2 * scale.lane) / 3;
  const onEngine = measures.includes("engine_error");
  const emulated = (name) => (onEngine ? `${name} (emulated)` : name);
  const shownIf = (isShown) => ({ visible: isShown || "legendonly" });
  const traces = [
    ...(onEngine ? [dots("On the engine", "engine_error", scale, { tone: "bad", grow: 2, ...shownIf(engineLeads) })] : []),
    dots(emulated("Plain FP16"), "error", scale, { tone: "fp16", grow: 1.5, nudge: 0.18, ...shownIf(!engineLeads) }),
    dots(emulated("With the plan"), "error_after", scale, { tone: "mixed", nudge: -0.18, ...shownIf(!engineLeads) }),
    dots(emulated("Local error"), "local_error", scale, { tone: "muted", ...shownIf(false) }),
    {
      name: "Kept in FP32",
      x: ticks.map((layer) => layer.index),
      y: ticks.map(() => rug),
      mode: "markers",
      marker: { symbol: "line-ns", size: 7, line: { color: colour("ink"), width: 1 } },
      hoverinfo: "none",
    },
  ];
  return draw(chart, traces, scale);
}

function drawRanges(chart) {
  const [top, normal, bottom] = [limits.largest, limits.normal, limits.subnormal].map(Math.log10);
  const marks = [
    { at: top, label: "<b>65,504</b>" },
    { at: normal, label: "<b>6.1e-5</b>" },
    { at: bottom, label: "<b>6e-8</b>" },
  ];
  const scale = logScale(["max_abs", "min_abs"], { least: -9, most: 6, floor: -12, ceiling: 12, marks });
  const traces = [
    dots("Smallest", "min_abs", scale, { tone: "faint" }),
    dots("Largest", "max_abs", scale, { tone: "ink", keep: (layer) => !isOutOfRange(layer) }),
    dots("Largest, out of range", "max_abs", scale, { tone: "bad", keep: isOutOfRange }),
  ];
  const bands = [band(normal, top, "mixed-wash", "FP16's normal range"), band(bottom, normal, "wash", "Subnormal")];
  return draw(chart, traces, scale, bands);
}

function drawCharts() {
  return Promise.all([drawErrors(charts[0]), drawRanges(charts[1])]);
}

function zoomTo(range) {
  inView = [...range];
  hideTooltip();
  drawCharts();
}

function zoomAround(centre, span) {
  const width = Math.max(span, 10);
  const from = Math.max(-0.5, Math.min(centre - width / 2, layers.length - 0.5 - width));
  zoomTo(width < layers.length ? [from, from + width] : wholeRange);
}

function zoomBy(factor) {
  const [from, to] = inView;
  zoomAround((from + to) / 2, (to - from) * factor);
}

function shiftBy(share) {
  const [from, to] = inView;
  zoomAround((from + to) / 2 + share * (to - from), to - from);
}

const zooms = {
  earlier: () => shiftBy(-0.5),
  later: () => shiftBy(0.5),
  marked: () => zoomAround(marked, 60),
  in: () => zoomBy(0.5),
  out: () => zoomBy(2),
  all: () => zoomTo(wholeRange),
};

drawCharts().then(() => {
  for (const chart of charts) {
    attachTooltip(chart);
    chart.on("plotly_relayout", () => zoomTo(chart.layout.xaxis.range));
    chart.on("plotly_doubleclick", zooms.all);
  }
  for (const button of document.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", zooms[button.dataset.zoom]);
  }
  darkTheme.addEventListener("change", drawCharts);
});

// The layers, as the charts and the table share them. Names reach the page through textContent alone.

const { measures, layers, marked, markLabel, engineLeads, limits } = JSON.parse(
  document.getElementById("data").textContent,
);

layers.forEach((layer, index) => {
  layer.index = index;
  layer.text = {};
  measures.forEach((measure, column) => {
    layer[measure] = layer.values[column] === null ? null : Number(layer.values[column]);
    layer.text[measure] = layer.texts[column];
  });
  // It says nothing about the plan's accuracy, so it is neither drawn nor sorted as an error.
  if (layer.harmless) [layer.error_after, layer.text.error_after] = [null, "harmless infinity"];
});

const isNonFinite = (value) => value !== null && !Number.isFinite(value);
const isOutOfRange = ({ max_abs }) => max_abs > limits.largest || (max_abs > 0 && max_abs < limits.normal);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function linkToCulprit(layer, content) {
  const link = Object.assign(document.createElement("a"), { href: `#culprit-${layer.culprit}` });
  link.append(content);
  return link;
}

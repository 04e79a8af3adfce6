// The table of all layers. It holds one page of rows at a time, so that its cost does not grow with the model.

const PAGE_ROWS = 50;
const table = document.querySelector("#layers table");
const headings = [...table.querySelectorAll("th")];
const [filter, op, subset, shown, previous, next] = ["filter", "op", "subset", "shown", "previous", "next"].map(
  (id) => document.getElementById(id),
);
const subsets = {
  all: () => true,
  culprits: (layer) => layer.culprit !== null,
  changed: (layer) => layer.cure !== "",
  nonFinite: (layer) => measures.some((key) => isNonFinite(layer[key])),
  outOfRange: isOutOfRange,
};
const collator = new Intl.Collator("en", { numeric: true });
const view = { key: "index", descending: false, start: 0, rows: layers };

// NaN ranks above infinity, and what was not measured comes last in both directions.
function compare({ [view.key]: a }, { [view.key]: b }) {
  if (a === null || b === null) return (a === null) - (b === null);
  const order =
    typeof a === "string" ? collator.compare(a, b) : Number.isNaN(a) - Number.isNaN(b) || (a > b) - (a < b);
  return view.descending ? -order : order;
}

function layerRow(layer) {
  const name = element("td", "", "name");
  const code = element("code", layer.name);
  name.append(layer.culprit === null ? code : linkToCulprit(layer, code));
  if (layer.index === marked) name.append(" ", element("span", markLabel, "role bad"));
  if (layer.module) name.append(element("small", layer.module));
  const row = document.createElement("tr");
  row.append(
    element("td", layer.index, "number index"),
    name,
    element("td", layer.op_type),
    element("td", layer.cure, "mixed"),
    ...measures.map((key) => {
      const isBad = isNonFinite(layer[key]) || (key === "max_abs" && isOutOfRange(layer));
      return element("td", layer.text[key], isBad ? "number bad" : "number");
    }),
  );
  headings.forEach((heading, at) => (row.cells[at].dataset.label = heading.textContent));
  return row;
}

function showPage(start) {
  const page = view.rows.slice(start, start + PAGE_ROWS);
  const [first, last, total] = [start + 1, start + page.length, view.rows.length].map((n) => n.toLocaleString("en"));
  view.start = start;
  table.tBodies[0].replaceChildren(...page.map(layerRow));
  shown.textContent = page.length ? `${first}–${last} of ${total}` : "No layer matches";
  previous.disabled = start === 0;
  next.disabled = start + PAGE_ROWS >= view.rows.length;
}

function refreshTable() {
  const words = filter.value.toLowerCase().split(/\s+/);
  const matches = (layer) => {
    const text = `${layer.name} ${layer.op_type} ${layer.module}`.toLowerCase();
    return (!op.value || layer.op_type === op.value) && words.every((word) => text.includes(word));
  };
  view.rows = layers.filter(subsets[subset.value]).filter(matches).sort(compare);
  const direction = view.descending ? "descending" : "ascending";
  for (const heading of headings) {
    heading.setAttribute("aria-sort", heading.dataset.key === view.key ? direction : "none");
  }
  showPage(0);
}

function turnTo(start) {
  showPage(start);
  table.scrollIntoView();
}

function leadToRow(link, layer) {
  link.addEventListener("click", () => {
    [filter.value, op.value, subset.value] = ["", "", "all"];
    refreshTable();
    const position = view.rows.indexOf(layer);
    showPage(position - (position % PAGE_ROWS));
    Object.assign(table.tBodies[0].rows[position % PAGE_ROWS], { className: "chosen", id: "chosen-layer" });
  });
  return Object.assign(link, { href: "#chosen-layer" });
}

for (const type of [...new Set(layers.map((layer) => layer.op_type))].sort(collator.compare)) {
  op.add(new Option(type, type));
}
for (const heading of headings) {
  heading.addEventListener("click", () => {
    const { key } = heading.dataset;
    view.descending = key === view.key ? !view.descending : key === "cure" || measures.includes(key);
    view.key = key;
    refreshTable();
  });
}
filter.addEventListener("input", refreshTable);
for (const select of [op, subset]) select.addEventListener("change", refreshTable);
previous.addEventListener("click", () => turnTo(view.start - PAGE_ROWS));
next.addEventListener("click", () => turnTo(view.start + PAGE_ROWS));
for (const link of document.querySelectorAll("a[data-row]")) leadToRow(link, layers[link.dataset.row]);
refreshTable();

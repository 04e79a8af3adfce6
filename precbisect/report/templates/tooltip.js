// What a chart says of one layer. A click or a tap holds it in place, so that its link can be followed.

const tooltip = document.getElementById("tooltip");
const GAP = 12;
let pointer = { clientX: 0, clientY: 0 };

function showTooltip(layer, isHeld) {
  if (tooltip.classList.contains("held") && !isHeld) return;
  const numbers = document.createElement("dl");
  for (const heading of document.querySelectorAll("#layers th")) {
    const { key } = heading.dataset;
    if (measures.includes(key)) numbers.append(element("dt", heading.textContent), element("dd", layer.text[key]));
  }
  const about = [`#${layer.index}`, layer.op_type, layer.module, layer.cure].filter(Boolean).join(" · ");
  const link =
    layer.culprit === null
      ? leadToRow(element("a", "Show in the table"), layer)
      : linkToCulprit(layer, "Why it is a culprit");
  tooltip.replaceChildren(element("code", layer.name), element("small", about), numbers);
  tooltip.append(isHeld ? link : element("small", "Click for more"));
  tooltip.classList.toggle("held", isHeld);
  tooltip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.style.left = `${beside(pointer.clientX, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${beside(pointer.clientY, tooltip.offsetHeight, clientHeight)}px`;
}

// Past the pointer if there is room, else before it, and never off the screen.
function beside(at, size, room) {
  return Math.max(4, at + GAP + size + 4 <= room ? at + GAP : at - GAP - size);
}

function hideTooltip() {
  tooltip.hidden = true;
  tooltip.classList.remove("held");
}

function attachTooltip(chart) {
  // A browser repeats a tap as a mouse's click, and Plotly would take the two for a double click.
  chart.addEventListener("touchend", (event) => {
    if (event.cancelable && event.target.closest(".draglayer")) event.preventDefault();
  });
  chart.on("plotly_hover", ({ points }) => showTooltip(layers[points[0].x], false));
  chart.on("plotly_click", ({ points }) => showTooltip(layers[points[0].x], true));
  chart.on("plotly_unhover", () => tooltip.classList.contains("held") || hideTooltip());
}

for (const type of ["pointermove", "pointerdown"]) addEventListener(type, (event) => (pointer = event), true);
addEventListener("pointerdown", ({ target }) => tooltip.contains(target) || hideTooltip(), true);
addEventListener("keydown", ({ key }) => key === "Escape" && hideTooltip());
addEventListener("scroll", hideTooltip);

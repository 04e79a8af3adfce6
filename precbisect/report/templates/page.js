// What works with or without a trace: links into folds, and copying.

// Not every browser opens the folds round a link's target.
addEventListener("click", ({ target }) => {
  let node = document.getElementById(target.closest?.("a")?.hash.slice(1));
  for (; node; node = node.parentElement) if (node instanceof HTMLDetailsElement) node.open = true;
});

for (const block of document.querySelectorAll("pre.copy")) {
  const button = Object.assign(document.createElement("button"), { textContent: "Copy", className: "copier" });
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(block.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      (block.closest("details") ?? {}).open = true;
      getSelection().selectAllChildren(block);
      button.textContent = "Selected";
    }
  });
  (block.closest("details") ?? block).before(button);
}

// The page reads without this. It adds copy buttons and the way into Perfetto, and spares the keyboard needless stops.

// Paper cannot be unfolded, and an answer must be whole.
addEventListener("beforeprint", () => document.querySelectorAll(".answer details, #warnings details").forEach((more) => (more.open = true)));

document.addEventListener("click", (event) => {
  const button = event.target.closest("#timeline, button[data-request]");
  if (perfetto && button) showInPerfetto(button.dataset.request);
});

// A table is a tab stop only while it has something to scroll.
const scrollers = new ResizeObserver((changes) => {
  for (const { target } of changes) {
    const overflows = target.scrollWidth > target.clientWidth || target.scrollHeight > target.clientHeight;
    if (overflows) target.tabIndex = 0;
    else target.removeAttribute("tabindex");
  }
});
document.querySelectorAll(".scrolls > table").forEach((table) => scrollers.observe(table.parentNode));

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // A page from plain HTTP or in a frame has no clipboard API. If this fails too, the text stays selected.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

for (const pre of document.querySelectorAll("pre")) {
  const button = Object.assign(document.createElement("button"), { type: "button", className: "copy", textContent: "Copy", ariaLive: "polite" });
  button.addEventListener("click", async () => (button.textContent = (await copy(pre.firstChild)) ? "Copied" : "Press Ctrl-C"));
  button.addEventListener("blur", () => (button.textContent = "Copy"));
  button.ariaDescription = pre.parentNode.previousElementSibling?.textContent;
  pre.before(button);
}

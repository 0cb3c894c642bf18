// The page reads without this. It adds tips that need no wait and work by touch.

const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
document.body.append(tip);

// A browser would show its own tip on top of ours.
for (const title of document.querySelectorAll(".chart title")) {
  title.parentNode.dataset.tip = title.textContent;
  title.remove();
}

function showTip(event) {
  const mark = event.target.closest("[data-tip]");
  tip.hidden = !mark;
  if (!mark) return;
  tip.textContent = mark.dataset.tip + (perfetto && mark.dataset.request ? "\nClick to open it in Perfetto" : "");
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = event.clientY - tip.offsetHeight - 12;
  tip.style.left = `${Math.max(8, Math.min(event.clientX + 12, room))}px`;
  tip.style.top = `${above > 0 ? above : event.clientY + 20}px`;
}
document.addEventListener("pointermove", showTip);
document.addEventListener("pointerdown", showTip);
addEventListener("scroll", () => (tip.hidden = true), true);

// Paper cannot be unfolded, and an answer must be whole.
addEventListener("beforeprint", () => document.querySelectorAll(".answer details, #warnings details").forEach((more) => (more.open = true)));

document.addEventListener("click", (event) => {
  const link = event.target.closest("#timeline, [data-request]");
  if (perfetto && link) showInPerfetto(link.dataset.request);
});

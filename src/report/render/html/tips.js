// The tips of charts, for a mouse, a finger and the keyboard.

const tip = Object.assign(document.createElement("div"), { className: "tip", role: "status", hidden: true });
document.body.append(tip);

// A browser would show its own tip on top of ours.
for (const title of document.querySelectorAll(".chart title")) {
  title.parentNode.dataset.tip = title.textContent;
  title.remove();
}

// The mark that the keyboard or a finger has chosen. A mouse chooses none.
let chosen = null;

function choose(mark) {
  chosen?.classList.remove("chosen");
  chosen = mark;
  chosen?.classList.add("chosen");
}

function hideTip() {
  choose(null);
  tip.hidden = true;
}

function fillTip(mark, ...hints) {
  tip.replaceChildren(mark.dataset.tip, ...hints);
  tip.hidden = false;
}

function placeTip(x, y) {
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  const above = y - tip.offsetHeight - 12;
  tip.style.left = `${Math.max(8, Math.min(x + 12, room))}px`;
  tip.style.top = `${above > 0 ? above : y + 28}px`;
}

function placeTipAt(mark) {
  const box = mark.getBoundingClientRect();
  placeTip(box.left + box.width / 2, box.top);
}

const opensPerfetto = (mark) => Boolean(perfetto && mark?.dataset.request);
const sourceLink = (mark) => mark?.parentNode.querySelector(":scope > a");

// Mouse

document.addEventListener("pointermove", (event) => {
  if (event.pointerType === "touch" || tip.contains(event.target)) return;
  const mark = event.target.closest("[data-tip]");
  if (!mark) return chosen ? undefined : hideTip();
  choose(null);
  fillTip(mark, opensPerfetto(mark) ? "\nClick to open it in Perfetto" : "");
  placeTip(event.clientX, event.clientY);
});

// Touch

// Whether the press that leads to the next click only showed a tip. Not every browser's click says what made it.
let onlyShowedTip = false;

document.addEventListener("pointerdown", (event) => {
  if (tip.contains(event.target)) return;
  const mark = event.target.closest("[data-tip]");
  onlyShowedTip = event.pointerType === "touch" && mark !== chosen;
  if (!mark) return hideTip();
  if (!onlyShowedTip) return;
  choose(mark);
  fillTip(mark);
  // A row can be too thin to hit a second time.
  if (opensPerfetto(mark)) {
    const button = Object.assign(document.createElement("button"), { type: "button", textContent: "Open in Perfetto" });
    button.dataset.request = mark.dataset.request;
    tip.append(button);
  }
  placeTip(event.clientX, event.clientY - 12);
});
document.addEventListener("pointercancel", hideTip);

document.addEventListener("click", (event) => {
  const mark = event.target.closest("[data-tip]");
  if (opensPerfetto(mark) && !onlyShowedTip) showInPerfetto(mark.dataset.request);
});

// Keyboard: a chart is one tab stop, and the arrow keys move within it.

function showChosen(mark) {
  choose(mark);
  const action = opensPerfetto(mark) ? "Enter opens it in Perfetto. " : sourceLink(mark) ? "Enter opens its source. " : "";
  fillTip(mark, `\n${action}Arrow keys move.`);
  mark.scrollIntoView({ block: "nearest", inline: "nearest" });
  placeTipAt(mark);
}

// Left and right go from mark to mark, and up and down from one bar, line or row to the next.
function markAfterKey(key, marks, scrollsSideways) {
  const rowOf = (mark) => mark.closest(".row") ?? mark;
  const rowStarts = marks.filter((mark, at) => at === 0 || rowOf(mark) !== rowOf(marks[at - 1]));
  const at = marks.indexOf(chosen);
  const row = at < 0 ? -1 : rowStarts.findIndex((mark) => rowOf(mark) === rowOf(chosen));
  const within = (list, index) => list[Math.max(0, Math.min(index, list.length - 1))];
  const moves = {
    ArrowLeft: scrollsSideways ? null : within(marks, at - 1),
    ArrowRight: scrollsSideways ? null : within(marks, at + 1),
    ArrowUp: within(rowStarts, row - 1),
    ArrowDown: within(rowStarts, row + 1),
    PageUp: within(rowStarts, row - 10),
    PageDown: within(rowStarts, row + 10),
    Home: marks[0],
    End: marks.at(-1),
  };
  return moves[key];
}

for (const plot of document.querySelectorAll(".plot")) {
  const marks = [...plot.querySelectorAll("[data-tip]")];
  if (marks.length === 0) continue;
  const stop = plot.closest(".scrolls") ?? plot;
  // A screen reader passes the arrow keys on only to an application.
  Object.assign(stop, { tabIndex: 0, role: "application", ariaRoleDescription: "chart", ariaLabel: plot.lastChild.ariaLabel });
  plot.querySelectorAll("a").forEach((link) => link.setAttribute("tabindex", -1));
  stop.addEventListener("focus", () => stop.matches(":focus-visible") && showChosen(marks.includes(chosen) ? chosen : marks[0]));
  stop.addEventListener("blur", () => marks.includes(chosen) && !tip.firstElementChild && hideTip());
  stop.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const next = markAfterKey(event.key, marks, stop !== plot);
    if (next) {
      event.preventDefault();
      showChosen(next);
    } else if (event.key === "Enter" && opensPerfetto(chosen)) {
      showInPerfetto(chosen.dataset.request);
    } else if (event.key === "Enter" && sourceLink(chosen)) {
      open(sourceLink(chosen).getAttribute("href"), "_blank", "noreferrer");
    }
  });
}

document.addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
addEventListener("scroll", () => (chosen && document.activeElement.matches(":focus-visible") ? placeTipAt(chosen) : hideTip()), true);

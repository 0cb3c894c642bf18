"use strict";
// The page reads without this. It adds tips that need no wait and work by touch, and the way into Perfetto.

const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
document.body.append(tip);
const perfetto = document.body.dataset.perfetto;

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

const PATIENCE_MS = 60_000;

// Perfetto drops what it is sent before it listens, so it is pinged until it answers.
function ready(ui, origin) {
  return new Promise((resolve, reject) => {
    const until = Date.now() + PATIENCE_MS;
    const timer = setInterval(() => {
      if (!ui.closed && Date.now() < until) return ui.postMessage("PING", "*");
      clearInterval(timer);
      reject(Error(`Perfetto did not answer at ${origin}. Name another with --perfetto URL.`));
    }, 100);
    addEventListener("message", (event) => {
      if (event.source !== ui || event.origin !== origin || event.data !== "PONG") return;
      clearInterval(timer);
      resolve();
    });
  });
}

async function timeline(request) {
  const query = request ? `?${new URLSearchParams({ request })}` : "";
  const response = await fetch(`timeline.json${query}`).catch(() => {
    throw Error("abreast open has stopped. Start it again, and go to the address that it prints.");
  });
  if (!response.ok) throw Error(await response.text());
  return response.arrayBuffer();
}

async function openTimeline(request) {
  const origin = new URL(perfetto).origin;
  const ui = open(perfetto);
  if (!ui) throw Error("The browser blocked Perfetto's tab. Allow pop-ups for this page.");
  const [buffer] = await Promise.all([timeline(request), ready(ui, origin)]);
  const title = request ? `${request}: ${document.title}` : document.title;
  ui.postMessage({ perfetto: { buffer, title, fileName: "timeline.json" } }, origin, [buffer]);
}

if (perfetto) {
  const problem = Object.assign(document.createElement("p"), { className: "problem", role: "alert" });
  document.body.append(problem);
  document.addEventListener("click", (event) => {
    problem.textContent = "";
    const link = event.target.closest("#timeline, [data-request]");
    if (link) openTimeline(link.dataset.request).catch((error) => (problem.textContent = error.message));
  });
}

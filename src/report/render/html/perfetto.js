"use strict";
// The way from a served page into Perfetto. page.js calls `showInPerfetto`.

const perfetto = document.body.dataset.perfetto;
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

const problem = Object.assign(document.createElement("p"), { className: "problem", role: "alert" });
document.body.append(problem);

// Without a request, it opens the whole timeline.
function showInPerfetto(request) {
  problem.textContent = "";
  openTimeline(request).catch((error) => (problem.textContent = error.message));
}

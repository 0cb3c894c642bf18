"use strict";
// The way from a served page into Perfetto. page.js calls `showInPerfetto`.

const perfetto = document.body.dataset.perfetto;

// Without a request, it opens the whole timeline.
const showInPerfetto = (() => {
  const PING_INTERVAL_MS = 100;
  const PATIENCE_MS = 3000;
  const REMEDY = "Name another with --perfetto URL.";

  const notice = Object.assign(document.createElement("p"), { className: "problem", role: "status" });
  document.body.append(notice);

  async function ask(path, request) {
    const query = request ? `?${new URLSearchParams({ request })}` : "";
    const response = await fetch(path + query).catch(() => {
      throw Error("abreast open has stopped. Start it again, and go to the address that it prints.");
    });
    if (!response.ok) throw Error(await response.text());
    return response;
  }

  // Resolves with true once Perfetto answers, or with false once its tab is closed. It drops what it is sent before it
  // listens, so it is pinged. The pings go on even if it cannot be reached, since a browser may have it cached.
  function answers(tab, origin, say, signal) {
    const started = Date.now();
    const unreachable = `Perfetto cannot be reached at ${origin}. ${REMEDY}`;
    let isReachable = true;
    fetch(perfetto, { method: "HEAD", mode: "no-cors", cache: "no-store", referrerPolicy: "no-referrer" }).catch(() => {
      isReachable = false;
    });
    return new Promise((resolve, reject) => {
      const timer = setInterval(() => {
        if (tab.closed) return isReachable ? resolve(false) : reject(Error(unreachable));
        tab.postMessage("PING", "*");
        if (!isReachable) say(unreachable);
        else if (Date.now() - started < PATIENCE_MS) say(`Waiting for Perfetto at ${origin}…`);
        else say(`Perfetto has not answered yet at ${origin}. Still waiting. ${REMEDY}`);
      }, PING_INTERVAL_MS);
      const listen = (event) => {
        if (event.source !== tab || event.origin !== origin || event.data !== "PONG") return;
        clearInterval(timer);
        say("Making the timeline…");
        resolve(true);
      };
      addEventListener("message", listen, { signal });
      signal.addEventListener("abort", () => clearInterval(timer));
    });
  }

  async function openTimeline(request, say, signal) {
    const origin = new URL(perfetto).origin;
    say("Opening Perfetto…");
    const tab = open(await (await ask("perfetto-link", request)).text());
    if (!tab) throw Error("The browser blocked Perfetto's tab. Allow pop-ups for this page.");
    const timeline = ask("timeline.pftrace", request).then((response) => response.arrayBuffer());
    // An empty Perfetto would hide the page that says what went wrong.
    timeline.catch(() => tab.close());
    const hasAnswered = await answers(tab, origin, say, signal);
    const buffer = await timeline;
    const title = request ? `${request}: ${document.title}` : document.title;
    if (hasAnswered) tab.postMessage({ perfetto: { buffer, title, fileName: "timeline.pftrace" } }, origin, [buffer]);
  }

  let latest;

  return async (request) => {
    const click = new AbortController();
    latest = click;
    notice.dataset.state = "waiting";
    // A screen reader reads out every change, so the same text is not set again.
    const say = (text) => {
      if (click === latest && notice.textContent !== text) notice.textContent = text;
    };
    try {
      await openTimeline(request, say, click.signal);
      say("");
    } catch (error) {
      say(error.message);
    } finally {
      click.abort();
      if (click === latest) notice.dataset.state = "done";
    }
  };
})();

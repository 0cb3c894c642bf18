// Headless Chromium and the local copy of the Perfetto UI, for the scripts that check in a browser.
"use strict";

const fs = require("node:fs");
const path = require("node:path");

const SET_UP = 'run eval "$(scripts/test --env)" first';
const TIMEOUT_MS = 300_000;

// Nothing listens there: the UI's files are answered from disk.
const PERFETTO = "http://localhost:18109";

// Perfetto files some losses under the severity "info", so those are picked by name.
const ERRORS = `select name, severity, value from stats where value > 0 and (
  severity in ('error', 'data_loss') or name = 'misplaced_end_event'
  or name glob 'flow_*' or name glob 'json_*' or name glob 'slice_*' or name glob 'track_event_*')`;

function findHome() {
  const home = process.env.ABREAST_PERFETTO_HOME;
  if (home && fs.existsSync(path.join(home, "ui/index.html"))) return path.resolve(home);
  throw Error(`ABREAST_PERFETTO_HOME does not name a folder with the Perfetto UI: ${SET_UP}`);
}

function findChromium() {
  const folders = (process.env.PATH ?? "").split(path.delimiter);
  const onPath = folders.map((folder) => path.join(folder, "chromium")).find(fs.existsSync);
  const program = process.env.CHROMIUM || onPath;
  if (!program) throw Error(`Chromium is neither on PATH nor in CHROMIUM: ${SET_UP}`);
  return program;
}

// The exit code is what `work` gives, or 2 if it throws.
async function withBrowser(name, work) {
  let browser;
  try {
    const { chromium } = require(path.join(findHome(), "node_modules/playwright-core"));
    browser = await chromium.launch({
      executablePath: findChromium(),
      args: [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
      ],
    });
    process.exitCode = await work(browser);
  } catch (error) {
    console.error(`${name}: ${error.message.split("\n    at ")[0]}`);
    process.exitCode = 2;
  } finally {
    await browser?.close();
  }
}

// Every request is dropped, except for Perfetto's files and what `isAllowed` lets through.
async function newContext(browser, options, isAllowed = () => false) {
  const context = await browser.newContext({ ...options, serviceWorkers: "block" });
  context.setDefaultTimeout(TIMEOUT_MS);
  await context.route("**/*", (route) => {
    const url = new URL(route.request().url());
    if (isAllowed(url)) return route.continue();
    const file = path.join(findHome(), "ui", url.pathname === "/" ? "index.html" : url.pathname);
    const isOurs = url.origin === PERFETTO && fs.existsSync(file);
    return isOurs ? route.fulfill({ path: file }) : route.abort();
  });
  // Perfetto's cookie banner would cover part of a screenshot.
  await context.addInitScript((origin) => {
    if (location.origin === origin) localStorage.setItem("cookieAck", "true");
  }, PERFETTO);
  return context;
}

function query(page, sql) {
  return page.evaluate(async (sql) => {
    // JSON has no 64-bit integers, so one that a number cannot hold becomes a string.
    const plain = (value) => {
      if (typeof value !== "bigint") return value;
      return Number.isSafeInteger(Number(value)) ? Number(value) : String(value);
    };
    const result = await app.trace.engine.query(sql);
    const rows = [];
    for (const row = result.iter({}); row.valid(); row.next()) {
      rows.push(Object.fromEntries(result.columns().map((name) => [name, plain(row.get(name))])));
    }
    return rows;
  }, sql);
}

module.exports = { ERRORS, PERFETTO, newContext, query, withBrowser };

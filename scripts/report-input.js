// Uses a report by keyboard and by touch, for `report-check --input`, and returns what happened.
"use strict";

const path = require("node:path");

const MAX_TAB_STOPS = 1000;

const screenshot = (page, folder, name) => folder && page.screenshot({ path: path.join(folder, `${name}.png`) });
const shownTip = (page) => page.evaluate(() => document.querySelector(".tip:not([hidden])")?.innerText ?? null);

// The requests that the page asks Perfetto for are listed in `opened`, and no answer comes, so no tab opens.
function recordOpenedRequests(page) {
  return page.evaluate(() => {
    window.opened = [];
    window.fetch = (address) => {
      opened.push(new URL(address, location).searchParams.get("request"));
      return new Promise(() => {});
    };
  });
}

// Runs in the page.
function describeFocus() {
  const focused = document.activeElement;
  if (focused === document.body || focused.wasFocused) return null;
  focused.wasFocused = true;
  const tip = document.querySelector(".tip:not([hidden])");
  return {
    isChart: focused.querySelector(".chart [data-tip]") !== null,
    hasOutline: getComputedStyle(focused).outlineStyle !== "none",
    hasTip: tip !== null,
  };
}

// Runs in the page, after every tab stop has had the focus.
function missedByTab() {
  const scrolls = (box) => box.scrollWidth > box.clientWidth;
  const wanted = [...document.querySelectorAll("a:not(svg a), button, summary, .plot")];
  wanted.push(...[...document.querySelectorAll(".scrolls")].filter(scrolls));
  const wasReached = (element) => element.wasFocused || element.closest(".scrolls")?.wasFocused;
  return wanted.filter((element) => element.checkVisibility() && !wasReached(element)).map((element) => element.outerHTML.slice(0, 80));
}

async function tabThrough(page) {
  const stops = [];
  while (stops.length < MAX_TAB_STOPS) {
    await page.keyboard.press("Tab");
    const stop = await page.evaluate(describeFocus);
    if (!stop) break;
    stops.push(stop);
  }
  return {
    stops: stops.length,
    withoutOutline: stops.filter((stop) => !stop.hasOutline).length,
    charts: stops.filter((stop) => stop.isChart).length,
    chartsWithTip: stops.filter((stop) => stop.isChart && stop.hasTip).length,
    missed: await page.evaluate(missedByTab),
  };
}

// The tip of each row of the first waterfall, and what Enter opens on the last.
async function arrowThroughWaterfall(page, screenshots) {
  const waterfall = page.locator(".plot:has([data-request])").first();
  if ((await waterfall.count()) === 0) return null;
  await waterfall.focus();
  await page.keyboard.press("Home");
  const tips = [];
  for (let left = await waterfall.locator("[data-request]").count(); left > 0; left--) {
    await page.keyboard.press("ArrowDown");
    tips.push(await shownTip(page));
  }
  await screenshot(page, screenshots, "keyboard");
  await page.keyboard.press("Enter");
  await page.keyboard.press("Escape");
  return { tips, opened: await page.evaluate(() => opened), tipAfterEscape: await shownTip(page) };
}

// The address that Enter opens on the last row of the first swim lanes.
async function openSource(page) {
  const lanes = page.locator(".scrolls:has(svg a)").first();
  if ((await lanes.count()) === 0) return null;
  await page.evaluate(() => (window.open = (address) => (window.source = address)));
  await lanes.press("End");
  await lanes.press("Enter");
  return page.evaluate(() => window.source ?? null);
}

// What each copy button puts on the clipboard, as pasting shows it.
async function copyEach(page) {
  const copied = [];
  await page.evaluate(() => document.body.append(document.createElement("textarea")));
  const field = page.locator("textarea");
  for (const button of await page.locator("button.copy:visible").all()) {
    await button.press("Enter");
    await page.locator("button.copy", { hasText: "Copied" }).waitFor();
    await field.fill("");
    await field.press("ControlOrMeta+V");
    copied.push(await field.inputValue());
  }
  return copied;
}

async function byKeyboard(page, screenshots) {
  await page.reload();
  await recordOpenedRequests(page);
  const tabbed = await tabThrough(page);
  const waterfall = await arrowThroughWaterfall(page, screenshots);
  return { ...tabbed, waterfall, source: await openSource(page), copied: await copyEach(page) };
}

// Runs in the page. It scrolls each wide table and chart to its end, and reads the names that are still on top.
function namesAfterScrolling() {
  const wide = [...document.querySelectorAll(".scrolls")].filter((box) => box.checkVisibility() && box.scrollWidth > box.clientWidth);
  return wide.map((box) => {
    box.scrollLeft = box.scrollWidth;
    const firstRow = box.querySelector("tbody tr")?.children ?? box.querySelectorAll(".names div:first-child");
    const isInView = (cell) => {
      cell.scrollIntoView({ block: "center", inline: "nearest" });
      box.scrollLeft = box.scrollWidth;
      const { left, top, height } = cell.getBoundingClientRect();
      return cell.contains(document.elementFromPoint(left + 2, top + height / 2));
    };
    const names = [...firstRow].slice(0, 2).filter(isInView).map((cell) => cell.textContent);
    return { label: box.ariaLabel, names };
  });
}

async function tapWaterfall(page, screenshots) {
  const row = page.locator(".plot [data-request]").first();
  if ((await row.count()) === 0) return null;
  await row.evaluate((row) => row.scrollIntoView({ block: "center" }));
  // A scroll hides the tip, and its event comes with the next frame.
  await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
  const { x, y, width, height } = await row.boundingBox();
  const opened = () => page.evaluate(() => [...opened]);
  await page.touchscreen.tap(x + width / 2, y + height / 2);
  const found = { tip: await shownTip(page), openedByRow: await opened() };
  await screenshot(page, screenshots, "touch");
  const button = page.locator(".tip button");
  if ((await button.count()) > 0) await button.tap();
  found.openedByButton = await opened();
  await page.touchscreen.tap(x + width / 4, y + height / 2);
  return { ...found, openedBySecondTap: await opened() };
}

async function byTouch(page, screenshots) {
  await recordOpenedRequests(page);
  const waterfall = await tapWaterfall(page, screenshots);
  const scrolled = await page.evaluate(namesAfterScrolling);
  if (screenshots) await page.screenshot({ path: path.join(screenshots, "narrow-scrolled.png"), fullPage: true });
  return { waterfall, scrolled };
}

module.exports = { byKeyboard, byTouch };

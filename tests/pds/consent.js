// Plays the user on the PDS's OAuth pages in Chromium, and prints the page that it ends on.
// Usage: node consent.js URL PASSWORD BUTTON

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { argv, env } from "node:process";

import { chromium } from "playwright-core";

const [url, password, button] = argv.slice(2);

const onPath = env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
const executablePath = env.CHROMIUM ?? onPath.find(existsSync);
assert.ok(executablePath, "put chromium on PATH, or set CHROMIUM to its path");
const args = [
  "--disable-gpu",
  "--disable-quic",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
];

const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ locale: "en-US" });
  await page.goto(url);
  await page.locator("input[type=password]").fill(password);
  await page.getByRole("button", { name: "Sign in", exact: true }).click();
  await page.getByRole("button", { name: button }).click();
  await page.waitForURL("http://127.0.0.1:*/callback?*");
  console.log(await page.locator("body").innerText());
} finally {
  await browser.close();
}

// The status page that the admin listener serves.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { after, before, test } from "node:test";

import { blankPage, launchBrowser, newProfile, newRelay, scratchPath } from "./support.js";

const TOKEN = "an-admin-token-for-the-tests-0123456789";
const MARKUP = "<img src=x onerror=alert(1)>";
const flags = ["--admin-token-file", scratchPath("admin-token")];
writeFileSync(flags[1], `${TOKEN}\n`, { mode: 0o600 });

let browser;
before(async () => (browser = await launchBrowser()));
after(() => browser.close());

async function openStatus(t, options = { flags }) {
  const relay = await newRelay(t, { webrtc: false, ...options });
  const profile = await newProfile(t, browser);
  const page = await profile.newPage();
  await page.goto(relay.adminOrigin);
  return { relay, profile, page };
}

async function unlock(page, token = TOKEN) {
  await page.getByLabel("Admin token").fill(token);
  await page.getByRole("button", { name: "Unlock" }).click();
}

function shows(page, selector, hasText) {
  return page.locator(selector, { hasText }).first().waitFor();
}

test("only the right token unlocks the page, and it is kept nowhere", async (t) => {
  const { relay, page } = await openStatus(t);
  await unlock(page, "wrong");
  await shows(page, "#notice", "that is not the admin token");
  assert.ok(await page.isHidden("#board"));

  await unlock(page);
  await shows(page, "#hosts-note", "No host is connected");
  assert.ok(await page.isHidden("#notice"));
  assert.equal(page.url(), `${relay.adminOrigin}/`);
  assert.equal(await page.evaluate(() => localStorage.length + sessionStorage.length), 0);

  await page.getByRole("button", { name: "Lock", exact: true }).click();
  assert.ok(await page.isHidden("#board"));
  assert.equal(await page.inputValue("#token"), "");
});

test("the page says when the admin API is off", async (t) => {
  const { page } = await openStatus(t, {});
  await unlock(page);
  await shows(page, "#notice", "--admin-token-file");
});

test("a host and its deliveries appear, and the feed outlives a restart", async (t) => {
  const { relay, profile, page } = await openStatus(t);
  await unlock(page);
  await shows(page, "#feed-note", "Live");
  const tab = await blankPage(profile, relay);
  const host = await tab.evaluate(async () => {
    const { listen, temporaryKey } = await import("/web/src/index.js");
    const key = await temporaryKey();
    const handler = () => Response.json({});
    const { url } = await listen({ relay: location.origin, key, handler, transport: "json" });
    return { url, did: key.did };
  });
  const call = await relay.caller(host, "submitBid");
  await call("{}");
  await shows(page, "#hosts tr", host.did);
  await shows(page, "#feed [data-kind=connected]", host.did);
  await shows(page, "#feed [data-kind=delivered]", /submitBid · 200/);
  await shows(page, "#requests tr", /^delivered1/);

  await relay.stop();
  await shows(page, "#feed-note", "Reconnecting");
  await relay.run();
  await shows(page, "#feed-note", "Live again");
  await call("{}");
  await page.locator("#feed [data-kind=delivered]").nth(1).waitFor();
});

test("what a peer writes stays text", async (t) => {
  const { relay, profile, page } = await openStatus(t);
  await unlock(page);
  await shows(page, "#feed-note", "Live");
  const tab = await blankPage(profile, relay);
  await tab.evaluate(async (did) => {
    const { temporaryKey } = await import("/web/src/index.js");
    const { SUBSCRIBE_METHOD, openSocket, parseRelay, register } =
      await import("/web/src/register.js");
    const [relay, key] = [parseRelay(location.origin), await temporaryKey()];
    const query = await register(relay, key, { audiences: [] }, new AbortController().signal);
    query.set("service_auth", await key.token(did, SUBSCRIBE_METHOD));
    openSocket(relay, `/xrpc/${SUBSCRIBE_METHOD}?${query}`);
  }, MARKUP);
  await shows(page, "#feed [data-kind=refused]", MARKUP);
  assert.equal(await page.locator("img").count(), 0);
});

test("many hosts and a flood of entries are cut short", async (t) => {
  const { page } = await openStatus(t);
  const host = { did: MARKUP, transport: "json", address: "127.0.0.1", serving: true };
  const counts = { ageSeconds: 1, openRequests: 0, bytesIn: 0, bytesOut: 0 };
  await page.route("**/api/hosts", (route) =>
    route.fulfill({ json: Array(1000).fill({ ...host, ...counts }) }),
  );
  const entries = Array.from({ length: 50_000 }, (_, n) => ({
    type: "event",
    data: { time: "2027-01-01T00:00:00Z", kind: "left", did: MARKUP, reason: `reason ${n}` },
  }));
  const body = [{ type: "subscribed" }, ...entries]
    .map((line) => `${JSON.stringify(line)}\n`)
    .join("");
  await page.route("**/api/tail", (route) => route.fulfill({ body }), { times: 1 });
  await unlock(page);
  await shows(page, "#feed tr:first-child", "reason 49999");
  await shows(page, "#hosts-note", "700 more");
  assert.equal(await page.locator("#feed tr").count(), 200);
  assert.equal(await page.locator("#hosts tr").count(), 300);
  assert.equal(await page.locator("img").count(), 0);
});

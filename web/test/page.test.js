// The page that the relay serves.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { MARKET, keyrelay, launchBrowser, newProfile, newRelay, silentUdp } from "./support.js";

let browser;
before(async () => (browser = await launchBrowser()));
after(() => browser.close());

async function openPage(profile, relay, link = "WebRTC") {
  const page = await profile.newPage();
  await page.goto(relay.origin);
  return { page, ...(await whenOnline(page, link)) };
}

async function whenOnline(page, link) {
  await page.locator("#status", { hasText: `Online over ${link}` }).waitFor();
  const command = await page.locator("#command", { hasText: "did:key" }).textContent();
  return { command, did: command.split(" ")[2], url: await page.textContent("#url") };
}

async function assertCallbacksArrive(relay, tab) {
  for (const name of ["submitBid", "submitAccept", "submitEvent"]) {
    const call = await relay.caller(tab, name);
    const body = JSON.stringify({ name, note: "Grüße ✓" });
    const { status, text, headers } = await call(body);
    assert.deepEqual([status, text], [200, '{"ok":true}']);
    assert.equal(headers["access-control-allow-origin"], "*");
    const newest = tab.page.locator("#callbacks li").first();
    const shown = await newest.locator(".name, .caller, .body").allTextContents();
    assert.deepEqual(shown, [name, call.issuer, body]);
  }
}

test("callbacks posted over HTTP reach the tab over WebRTC", async (t) => {
  const relay = await newRelay(t);
  await assertCallbacksArrive(relay, await openPage(await newProfile(t, browser), relay));
});

test("the copied command works as it is", async (t) => {
  const permissions = ["clipboard-read", "clipboard-write"];
  const { page } = await openPage(await newProfile(t, browser, { permissions }), await newRelay(t));
  await page.getByRole("button", { name: "Copy the command" }).click();
  await page.getByText("Copied").waitFor();
  const copied = await page.evaluate(() => navigator.clipboard.readText());
  const [program, ...args] = copied.replaceAll("'", "").split(" ");
  assert.equal(program, "keyrelay");
  assert.equal(await keyrelay(...args), '{"ok":true}');
  assert.equal(await page.textContent(".body"), '{"hello":"tab"}');
});

test("markup is shown as text, and only the last 100 callbacks are kept", async (t) => {
  const relay = await newRelay(t);
  const tab = await openPage(await newProfile(t, browser), relay);
  const call = await relay.caller(tab, "submitBid");
  const markup = '{"note":"</pre><img src=x onerror=alert(1)><b>bold</b>"}';
  await Promise.all(Array.from({ length: 100 }, () => call("{}")));
  await call(markup);
  assert.equal(await tab.page.textContent(".body"), markup);
  assert.equal(await tab.page.locator("img, b").count(), 0);
  assert.equal(await tab.page.locator("#callbacks li").count(), 100);
  assert.equal(await tab.page.textContent("#count"), "last 100 of 101");
});

test("only verified callbacks are shown", async (t) => {
  const relay = await newRelay(t);
  const { page, url } = await openPage(await newProfile(t, browser), relay);
  const post = async (path, headers) => {
    return (await relay.fetch(url + path, { headers, body: "{}" })).status;
  };
  const forged = { "x-relay-caller": "did:web:example.com" };
  assert.equal(await post(`${MARKET}submitBid`, forged), 401);
  assert.equal(await post("/other", forged), 404);
  const token = await keyrelay("token", url, "submitBid", "--audience", "did:web:example.com");
  assert.equal(await post(`${MARKET}submitBid`, { authorization: `Bearer ${token}` }), 401);
  assert.equal((await relay.fetch(`${url}${MARKET}submitBid`, { method: "OPTIONS" })).status, 204);
  assert.equal(await page.locator("#callbacks li").count(), 0);
});

test("the key survives a reload and cannot be exported", async (t) => {
  const relay = await newRelay(t);
  const tab = await openPage(await newProfile(t, browser), relay);
  await tab.page.reload();
  assert.equal((await whenOnline(tab.page, "WebRTC")).url, tab.url);
  await assertCallbacksArrive(relay, tab);

  const outcome = await tab.page.evaluate(async () => {
    const result = (request) =>
      new Promise((done) => (request.onsuccess = () => done(request.result)));
    const database = await result(indexedDB.open("keyrelay"));
    const pair = await result(database.transaction("keys").objectStore("keys").get("default"));
    return crypto.subtle.exportKey("jwk", pair.privateKey).catch((error) => error.message);
  });
  assert.match(outcome, /not extractable/);
});

for (const [signal, link] of [
  ["SIGTERM", "WebRTC"],
  ["SIGKILL", "WebRTC"],
  ["SIGKILL", "WebSocket"],
]) {
  test(`the tab is back on ${link} after the relay gets ${signal} and restarts`, async (t) => {
    const relay = await newRelay(t, { webrtc: link === "WebRTC" });
    const tab = await openPage(await newProfile(t, browser), relay, link);
    await relay.stop(signal);
    await tab.page.locator("#status", { hasText: "Reconnecting" }).waitFor();
    await relay.run();
    await whenOnline(tab.page, link);
    await assertCallbacksArrive(relay, tab);
  });
}

test("with UDP unavailable the tab falls back to json", async (t) => {
  const silent = await silentUdp();
  t.after(() => silent.close());
  const flags = ["--webrtc-advertise", `127.0.0.1:${silent.address().port}`];
  const relay = await newRelay(t, { flags });
  const tab = await openPage(await newProfile(t, browser), relay, "WebSocket");
  assert.match(await tab.page.textContent("#notice"), /UDP may be blocked/);
  await assertCallbacksArrive(relay, tab);
});

test("a key that the relay does not allow stops with the reason", async (t) => {
  const allowed = "did:key:zQ3shk5ziU9prWXNUPwq7Qhou1A5LoQ75vW6crSDMMXCUA71v";
  const relay = await newRelay(t, { flags: ["--allowed-dids", allowed] });
  const page = await (await newProfile(t, browser)).newPage();
  await page.goto(relay.origin);
  await page.locator("#status", { hasText: "Stopped" }).waitFor();
  assert.match(await page.textContent("#notice"), /not in allowlist/);
});

// The module that the relay serves, with a handler of the tests' own.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { buffer } from "node:stream/consumers";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Relay, blankPage, launchBrowser, newProfile, newRelay, until } from "./support.js";

let browser, relay;
before(async () => ([browser, relay] = await Promise.all([launchBrowser(), Relay.start()])));
after(() => Promise.all([browser.close(), relay.stop()]));

/** Runs in the browser. */
async function startHost(options) {
  const { listen, temporaryKey } = await import("/web/src/index.js");
  const seen = (window.seen = { statuses: [], events: [] });
  const encode = (text) => new TextEncoder().encode(text);
  const stream = (source) => new Response(new ReadableStream(source));
  const routes = {
    inspect: ({ method, url, headers }) =>
      Response.json({ method, url, headers: Object.fromEntries(headers) }),
    status: ({ url }) => new Response(null, { status: Number(url.split("?code=")[1]) }),
    text: () => new Response("hello", { headers: { "content-length": "5", "x-one": "1" } }),
    binary: () => new Response(Uint8Array.of(0xff, 0xfe)),
    throws: () => Promise.reject(new Error("a secret")),
    nothing: () => undefined,
    broken: () =>
      stream({
        start(controller) {
          controller.enqueue(encode("half"));
          setTimeout(() => controller.error(new Error("broken")), 100);
        },
      }),
    endless({ signal }) {
      signal.onabort = () => seen.events.push("aborted");
      const start = (controller) => controller.enqueue(encode("first"));
      return stream({ start, cancel: () => seen.events.push("cancelled") });
    },
    large() {
      seen.pieces = 0;
      const pull = (controller) =>
        seen.pieces++ < 32 ? controller.enqueue(new Uint8Array(1 << 20)) : controller.close();
      return stream({ pull });
    },
    held: () => new Promise((resolve) => (window.release = () => resolve(new Response("late")))),
  };
  const echo = async (request) => new Response(await request.arrayBuffer());
  const key = await temporaryKey();
  window.listener = await listen({
    relay: location.origin,
    key,
    handler: (request) => (routes[new URL(request.url).pathname.slice(1)] ?? echo)(request),
    onStatus: ({ state, transport }) => seen.statuses.push(transport ?? state),
    ...options,
  });
  return { did: key.did, url: window.listener.url };
}

async function newHost(t, options) {
  const page = await blankPage(await newProfile(t, browser), relay);
  return { page, ...(await page.evaluate(startHost, options)) };
}

for (const transport of ["webrtc", "json"]) {
  test(`${transport}: a 1 MiB callback is intact both ways`, async (t) => {
    const call = await relay.caller(await newHost(t, { transport }), "submitBid");
    const body = `\ufeff{"✓": 12345678901234567890, "pad": "${randomBytes(1 << 19).toString("hex")}"}`;
    const { status, text } = await call(body);
    assert.equal(status, 200);
    assert.ok(text === body, "the body changed");
  });

  test(`${transport}: concurrent requests each get their own answer`, async (t) => {
    const { url } = await newHost(t, { transport });
    for (let round = 0; round < 3; round++) {
      const bodies = Array.from({ length: 50 }, (_, index) => `${round}.${index} `.repeat(1000));
      const replies = await Promise.all(bodies.map((body) => relay.fetch(`${url}/echo`, { body })));
      assert.deepEqual(
        replies.map(({ text }) => text),
        bodies,
      );
    }
  });

  test(`${transport}: the handler sees the URL and every header`, async (t) => {
    const { url } = await newHost(t, { transport });
    const headers = { cookie: "a=1", origin: "https://example.com", "x-name": "\xe2\x9c\x93" };
    const seen = JSON.parse((await relay.fetch(`${url}/inspect?a=1&b=%26`, { headers })).text);
    assert.equal(seen.url, `${url}/inspect?a=1&b=%26`);
    assert.deepEqual(seen.headers, { ...seen.headers, ...headers, host: new URL(url).host });
    assert.ok(seen.headers["x-relay-request-id"]);
  });

  test(`${transport}: HEAD, 204 and 304 have no body`, async (t) => {
    const { url } = await newHost(t, { transport });
    const { headers, text } = await relay.fetch(`${url}/text`, { method: "HEAD" });
    assert.deepEqual([headers["content-length"], headers["x-one"], text], ["5", "1", ""]);
    for (const code of [204, 304, 201]) {
      const { status, text } = await relay.fetch(`${url}/status?code=${code}`);
      assert.deepEqual([status, text], [code, ""]);
    }
    assert.equal((await relay.fetch(`${url}/text`)).text, "hello");
  });

  test(`${transport}: failures are answered, and give nothing away`, async (t) => {
    const { url } = await newHost(t, { transport });
    for (const path of ["throws", "nothing"]) {
      const { status, text } = await relay.fetch(`${url}/${path}`);
      assert.equal(status, 500);
      assert.doesNotMatch(text, /secret/);
    }
    assert.equal((await relay.fetch(`${url}/echo`, { method: "TRACE" })).status, 422);
  });

  test(`${transport}: closing aborts open requests and leaves the relay`, async (t) => {
    const { page, url } = await newHost(t, { transport });
    await relay.fetch(`${url}/text`);
    const pending = relay.fetch(`${url}/held`);
    await page.waitForFunction(() => window.release);
    await page.evaluate(() => (window.listener.close(), window.listener.closed));
    assert.equal((await pending).status, 502);
    const statuses = await page.evaluate(() => window.seen.statuses);
    assert.deepEqual(statuses, ["connecting", transport, "stopped"]);
  });
}

test("webrtc: a chunked binary upload is intact, with Expect too", async (t) => {
  const { url } = await newHost(t, { transport: "webrtc" });
  const body = [1, 70_000, 1 << 20].map((length) => randomBytes(length));
  for (const headers of [{}, { expect: "100-continue" }]) {
    const { bytes } = await relay.fetch(`${url}/echo`, { body, headers });
    assert.ok(bytes.equals(Buffer.concat(body)), "the body changed");
  }
});

test("webrtc: a body over the limit is refused before it is sent", async (t) => {
  const { url } = await newHost(t, { transport: "webrtc" });
  const outgoing = relay.open(`${url}/echo`, {
    method: "POST",
    headers: { "content-length": 33 << 20 },
  });
  outgoing.write("start");
  const [response] = await once(outgoing, "response");
  assert.equal(response.statusCode, 413);
  outgoing.destroy();
});

test("webrtc: a reply that breaks off does not look complete", async (t) => {
  const { url } = await newHost(t, { transport: "webrtc" });
  await assert.rejects(relay.fetch(`${url}/broken`), { code: "ECONNRESET" });
  assert.equal((await relay.fetch(`${url}/text`)).text, "hello");
});

test("webrtc: a reply streams, and stops when its caller leaves", async (t) => {
  const { page, url } = await newHost(t, { transport: "webrtc" });
  const [response] = await once(relay.open(`${url}/endless`).end(), "response");
  assert.equal(`${await once(response, "data")}`, "first");
  response.destroy();
  await page.waitForFunction(() => window.seen.events.toSorted().join() === "aborted,cancelled");
});

test("webrtc: a large reply waits for its caller", async (t) => {
  const { page, url } = await newHost(t, { transport: "webrtc" });
  const [response] = await once(relay.open(`${url}/large`).end(), "response");
  const pieces = () => page.evaluate(() => window.seen.pieces);
  await until("the host waits", async () => (await pieces()) === (await sleep(500).then(pieces)));
  assert.ok((await pieces()) < 16);
  assert.equal((await buffer(response)).length, 32 << 20);
});

test("json: a reply that the link would damage is a 502", async (t) => {
  const { url } = await newHost(t, { transport: "json" });
  for (const [path, why] of [
    ["binary", /not UTF-8/],
    ["broken", /broke off/],
  ]) {
    const { status, text } = await relay.fetch(`${url}/${path}`);
    assert.equal(status, 502);
    assert.match(text, why);
  }
});

test("json: a relay with no gate is not believed, and its keepalive is answered", async (t) => {
  const profile = await newProfile(t, browser);
  const replies = {};
  await profile.routeWebSocket(/subscribe/, (socket) => {
    const send = (kind, members) => {
      socket.send(
        JSON.stringify({ $type: `com.fedproxy.temp.xrpc.subscribe#${kind}`, ...members }),
      );
    };
    socket.onMessage((text) => (replies[JSON.parse(text).requestId] = JSON.parse(text)));
    send("registered", { subdomain: "label" });
    const headers = { "X-Relay-Caller": "did:web:example.com", accept: "*/*" };
    send("request", { requestId: "forged", method: "GET", path: "/inspect", headers });
    const path = "/xrpc/com.publicdomainrelay.temp.keepalive.ping";
    send("request", { requestId: "ping", method: "GET", path });
    send("request", { requestId: "old", method: "POST", path: "/echo", body: { a: 1 } });
  });
  await (await blankPage(profile, relay)).evaluate(startHost, { transport: "json" });
  await until("all are answered", () => replies.forged && replies.ping && replies.old);
  assert.deepEqual(JSON.parse(replies.forged.body).headers, { accept: "*/*" });
  assert.equal(replies.ping.status, 204);
  assert.equal(replies.old.body, '{"a":1}');
});

test("auto: moves from json to WebRTC without losing an open request", async (t) => {
  const page = await blankPage(await newProfile(t, browser), relay);
  let isOff = true;
  await page.route(/link\/webrtc\?/, (route) =>
    isOff ? route.fulfill({ status: 404 }) : route.continue(),
  );
  const opening = page.waitForEvent("websocket");
  const { url } = await page.evaluate(startHost, { webrtcRetryMs: 200 });
  const socket = await opening;
  const pending = relay.fetch(`${url}/held`);
  await page.waitForFunction(() => window.release);

  isOff = false;
  await page.waitForFunction(() => window.seen.statuses.join() === "connecting,json,webrtc");
  await until("WebRTC serves", async () => (await relay.fetch(`${url}/binary`)).status === 200);
  await page.evaluate(() => window.release());
  assert.equal((await pending).text, "late");
  await until("the json link has closed", () => socket.isClosed());
});

test("asking for WebRTC where it is off is a final refusal", async (t) => {
  const page = await blankPage(await newProfile(t, browser), await newRelay(t, { webrtc: false }));
  await assert.rejects(page.evaluate(startHost, { transport: "webrtc" }), /WebRTC turned off/);
});

test("tabs that race to make the key get the same one", async (t) => {
  const profile = await newProfile(t, browser);
  const pages = await Promise.all([blankPage(profile, relay), blankPage(profile, relay)]);
  const race = async () => {
    const { loadKey } = await import("/web/src/index.js");
    return Promise.all(Array.from({ length: 10 }, async () => (await loadKey()).did));
  };
  const dids = await Promise.all(pages.map((page) => page.evaluate(race)));
  assert.equal(new Set(dids.flat()).size, 1);
});

test("the relay is told the host's repo", async (t) => {
  const page = await blankPage(await newProfile(t, browser), relay);
  await assert.rejects(page.evaluate(startHost, { repo: "alice.test" }), /must be DIDs/);
  const unfit = { repo: "did:plc:a b", transport: "webrtc" };
  await assert.rejects(page.evaluate(startHost, unfit), /the relay refused.*repo is not a DID/);
});

// The event channel, between the module that the relay serves and the command line.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { after, before, test } from "node:test";

import {
  Relay,
  blankPage,
  keyrelay,
  launchBrowser,
  newProfile,
  newRelay,
  scratchPath,
  startKeyrelay,
  until,
} from "./support.js";

let browser, shared;
before(async () => {
  [browser, shared] = await Promise.all([launchBrowser(), Relay.start({ webrtc: false })]);
});
after(() => Promise.all([browser.close(), shared.stop()]));

/** A page with `connect()`, which makes a client with a new key, and `take(watch, count)`. */
async function openTab(t, relay = shared) {
  const page = await blankPage(await newProfile(t, browser), relay);
  await page.evaluate(async () => {
    const { openEvents, temporaryKey } = await import("/web/src/index.js");
    window.connect = async (options) => {
      const key = options?.key ?? (await temporaryKey());
      const events = openEvents({ relay: location.origin, key, ...options });
      return Object.assign(events, { key, did: key.did });
    };
    window.take = async (watch, count) => {
      const notices = [];
      while (notices.length < count) {
        const { done, value } = await watch.next().catch((error) => ({ value: `${error}` }));
        notices.push(done ? "done" : value.type === "event" ? value.data : (value.type ?? value));
      }
      return notices;
    };
  });
  return page;
}

/** `evaluate` has no deadline of its own. */
const options = { timeout: 20_000 };

async function newKey() {
  const path = scratchPath(randomUUID());
  const did = await keyrelay("key", "new", "--key", path);
  return { did, flags: ["--relay", shared.origin, "--key", path] };
}

test("what a tab publishes before it closes reaches the command line", options, async (t) => {
  const [page, key] = await Promise.all([openTab(t), newKey()]);
  const did = await page.evaluate(
    async () => (window.events = await window.connect({ publish: true })).did,
  );
  const watch = startKeyrelay(t, "watch", did, "count", ...key.flags);
  await until("it has subscribed", () => watch.log.includes("subscribed as"));
  await page.evaluate(
    async (guard) => {
      await window.events.declare("count", { guard });
      // More than the queue and the socket's buffer hold.
      const text = "Grüße\n".repeat(200);
      for (let n = 0; n < 2000; n++) await window.events.publish("count", { n, text });
      await window.events.close();
    },
    [key.did],
  );
  await until("all have come", () => watch.out.split("\n").length > 2000);
  const events = watch.out
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
  assert.deepEqual(
    events.map(({ data }) => data.n),
    [...Array(2000).keys()],
  );
  assert.deepEqual(events[0], {
    publisher: did,
    event: "count",
    data: { n: 0, text: "Grüße\n".repeat(200) },
  });
});

test(
  "a tab watches the command line, with a filter, a tag and a first shot",
  options,
  async (t) => {
    const [page, { did, flags }] = await Promise.all([openTab(t), newKey()]);
    const subscribed = await page.evaluate(async (publisher) => {
      window.events = await window.connect();
      window.all = window.events.subscribe({ publisher, event: "load" });
      window.some = window.events.subscribe({
        publisher,
        event: "load",
        filter: { vm: "b" },
        tag: { view: 1 },
      });
      return [await window.take(window.all, 1), await window.take(window.some, 1)].flat();
    }, did);
    assert.deepEqual(subscribed, ["subscribed", "subscribed"]);

    const publisher = startKeyrelay(t, "publish", ...flags, "--public", "load");
    const loads = [{ vm: "a" }, { vm: "b" }, { vm: "c" }];
    for (const data of loads) publisher.stdin.write(`${JSON.stringify({ event: "load", data })}\n`);
    assert.deepEqual(await page.evaluate(() => window.take(window.all, 3)), loads);
    assert.deepEqual(await page.evaluate(async () => (await window.some.next()).value), {
      type: "event",
      publisher: did,
      event: "load",
      tag: { view: 1 },
      data: { vm: "b" },
    });

    const late = await page.evaluate(
      (publisher) =>
        window.take(window.events.subscribe({ publisher, event: "load", firstShot: true }), 2),
      did,
    );
    assert.deepEqual(late, ["subscribed", { vm: "c" }]);
    publisher.stdin.end();
    assert.deepEqual(await once(publisher, "exit"), [0, null]);
  },
);

test("a guard ends the watches that it leaves out, and only those", options, async (t) => {
  const page = await openTab(t);
  const { did, seen } = await page.evaluate(async () => {
    const [source, watcher] = [await window.connect({ publish: true }), await window.connect()];
    const [secret, open] = ["secret", "open"].map((event) =>
      watcher.subscribe({ publisher: source.did, event }),
    );
    await window.take(open, 1);
    await source.declare("secret", { guard: [] });
    await source.declare("open");
    await source.publish("secret", 1);
    await source.publish("open", 2);
    return { did: source.did, seen: [await window.take(secret, 3), await window.take(open, 1)] };
  });
  const refusal = "RefusedError: the relay refused secret: the event's guard does not list you";
  assert.deepEqual(seen, [["subscribed", refusal, "done"], [2]]);
  await assert.rejects(keyrelay("watch", did, "secret", ...(await newKey()).flags), /guard/);
});

test(
  "after a restart, a tab declares and subscribes again and is told of the gap",
  options,
  async (t) => {
    const relay = await newRelay(t, { webrtc: false });
    const page = await openTab(t, relay);
    const first = await page.evaluate(async () => {
      const onStatus = ({ state }) => (window.state = state);
      const events = (window.events = await window.connect({ publish: true, onStatus }));
      window.watch = events.subscribe({ publisher: events.did, event: "tick" });
      await events.declare("tick");
      await events.publish("tick", 1);
      return window.take(window.watch, 2);
    });
    assert.deepEqual(first, ["subscribed", 1]);
    await relay.stop();
    await until("the tab has noticed", () => page.evaluate(() => window.state === "reconnecting"));
    await page.evaluate(() => window.events.publish("tick", 2));
    await relay.run();
    assert.deepEqual(await page.evaluate(() => window.take(window.watch, 3)), [
      "missed",
      "subscribed",
      2,
    ]);
  },
);

test("a watch that is not read misses events, and holds up no other", options, async (t) => {
  const page = await openTab(t);
  const { kept, next } = await page.evaluate(async () => {
    const events = await window.connect({ publish: true });
    const [unread, read] = [1, 2].map(() =>
      events.subscribe({ publisher: events.did, event: "big" }),
    );
    await events.declare("big");
    await window.take(read, 1);
    for (let n = 0; n < 60; n++) {
      await events.publish("big", "x".repeat(100_000));
      await window.take(read, 1);
    }
    // Its answer comes after the last event of both watches.
    await events.subscribe({ publisher: events.did, event: "other" }).next();
    let kept = 0;
    while ((await unread.next()).value.type !== "missed") kept++;
    await events.publish("big", "after");
    return { kept, next: await window.take(unread, 1) };
  });
  assert.ok(kept > 30 && kept < 50, `${kept} were kept`);
  assert.deepEqual(next, ["after"]);
});

test("watches may come and go while the channel closes", options, async (t) => {
  const page = await openTab(t);
  const seen = await page.evaluate(async () => {
    const events = await window.connect({ publish: true });
    const subscribe = () => events.subscribe({ publisher: events.did, event: "a" });
    const [left, dropped, held] = [subscribe(), subscribe(), subscribe()];
    for await (const notice of left) if (notice.type === "subscribed") break;
    await events.declare("a");
    await events.publish("a", 1);
    const closed = events.close();
    dropped.close();
    const late = subscribe();
    await closed;
    const watches = [left, dropped, late, subscribe()].map((watch) => window.take(watch, 1));
    return [
      (await Promise.all(watches)).flat(),
      await window.take(held, 3),
      await events.publish("a", 2).catch(({ message }) => message),
    ];
  });
  assert.deepEqual(seen, [
    Array(4).fill("done"),
    ["subscribed", 1, "done"],
    "the event channel has closed",
  ]);
});

test("a refused card is final, and a refused event is not", options, async (t) => {
  const flags = ["--allowed-dids", (await newKey()).did];
  const page = await openTab(t, await newRelay(t, { webrtc: false, flags }));
  const [closed, watched, refused, goesOn] = await page.evaluate(async () => {
    const stranger = await window.connect({ publish: true });
    const subscription = { publisher: stranger.did, event: "a" };
    const watch = stranger.subscribe(subscription);
    const { promise: refused, resolve: onRefused } = Promise.withResolvers();
    const watcher = await window.connect({ onRefused });
    await watcher.declare("a");
    return [
      await stranger.closed.catch(String),
      ...(await window.take(watch, 1)),
      String(await refused),
      ...(await window.take(watcher.subscribe(subscription), 1)),
    ];
  });
  assert.match(closed, /^RefusedError: the relay refused: /);
  assert.equal(watched, closed);
  assert.match(refused, /^RefusedError: the relay refused a: .*did not ask to publish/);
  assert.equal(goesOn, "subscribed");
});

test("bad arguments are rejected, and so is a queue without end", options, async (t) => {
  const page = await openTab(t);
  const errors = await page.evaluate(async () => {
    const stopping = new AbortController();
    const events = await window.connect({ publish: true, signal: stopping.signal });
    const attempts = [
      () => events.publish("a b", 1),
      () => events.declare("a", [events.did]),
      () => events.declare("a", { guard: events.did }),
      async () => events.subscribe({ event: "a" }),
      () => Promise.all(Array.from({ length: 5000 }, () => events.publish("a", 1))),
    ].map((attempt) => attempt().catch(String));
    stopping.abort();
    await events.closed;
    return Promise.all(attempts);
  });
  for (const error of errors.slice(0, -1)) assert.match(error, /^TypeError/);
  assert.match(errors.at(-1), /too many events are queued/);
});

// What a relay's well-formed requests do not reach.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as settle } from "node:timers/promises";

import { Budget } from "../src/exchange.js";
import { ByteQueue, serveConnection } from "../src/http1.js";

const echo = async ({ body }) => new Response(body);

/** Feeds `text` to a connection in messages of `size` bytes, and returns what it wrote. */
async function converse(text, { size = 16_384, answer = echo, budget = new Budget() } = {}) {
  const { signal: closed } = new AbortController();
  const input = new ByteQueue(closed);
  const messages = [];
  const write = async (bytes) => void messages.push(bytes);
  const serving = serveConnection({ input, write, closed }, { url: "", answer, budget });
  for (let start = 0; start < text.length; start += size) {
    input.push(Buffer.from(text.slice(start, start + size), "latin1"));
    await settle();
  }
  await serving;
  assert.ok(messages.every(({ length }) => length <= 16_384));
  return Buffer.concat(messages).toString("latin1");
}

test("message boundaries mean nothing, and the connection is kept alive", async () => {
  const requests =
    "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n1\r\nc\r\n0\r\nT: 1\r\n\r\n" +
    "POST / HTTP/1.1\r\nContent-Length: 2\r\nConnection: close\r\n\r\nde";
  const head = "HTTP/1.1 200 \r\ntransfer-encoding: chunked\r\n";
  const replies = `${head}\r\n3\r\nabc\r\n0\r\n\r\n${head}connection: close\r\n\r\n2\r\nde\r\n0\r\n\r\n`;
  for (const size of [1, 7, 1000]) assert.equal(await converse(requests, { size }), replies);
});

test("a large reply is cut into messages of 16 KiB", async () => {
  const answer = async () =>
    new Response("x".repeat(100_000), { headers: { a: "b".repeat(20_000) } });
  assert.ok((await converse("GET / HTTP/1.0\r\n\r\n", { answer })).endsWith("x\r\n0\r\n\r\n"));
});

test("a bad request is answered, and ends the connection", async () => {
  for (const [status, rest] of [
    [400, "no colon\r\n\r\n"],
    [400, "Bare: feed\n\r\n"],
    [400, "Content-Length: -1\r\n\r\n"],
    [400, "Content-Length: 1\r\nContent-Length: 2\r\n\r\n"],
    [400, "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"],
    [400, "Transfer-Encoding: gzip\r\n\r\n"],
    [400, "Transfer-Encoding: chunked\r\n\r\nzz\r\n"],
    [400, "Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n"],
    [413, "Content-Length: 99999999999\r\n\r\n"],
    [431, "a: b\r\n".repeat(12_000)],
  ]) {
    const reply = await converse(`POST / HTTP/1.1\r\n${rest}`, { answer: assert.fail });
    assert.match(reply, new RegExp(`^HTTP/1.1 ${status} .*connection: close`, "s"));
  }
});

test("a body over the budget is a 503, and gives its room back", async () => {
  const budget = Object.assign(new Budget(), { free: 10 });
  const request = `POST / HTTP/1.1\r\nContent-Length: 20\r\n\r\n${"x".repeat(20)}`;
  assert.match(await converse(request, { budget, size: 4 }), /^HTTP\/1.1 503 .*retry-after/s);
  assert.equal(budget.free, 10);
});

// A real relay, a real browser, and a caller.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { request } from "node:http";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

import { chromium } from "playwright-core";

export const MARKET = "/xrpc/com.publicdomainrelay.temp.market.";

const DEADLINE_MS = 20_000;
const BINARY = process.env.KEYRELAY;
assert.ok(BINARY && existsSync(BINARY), "set KEYRELAY to the path of a keyrelay binary");

const folder = mkdtempSync(join(tmpdir(), "keyrelay-web-"));
process.on("exit", () => rmSync(folder, { recursive: true }));
/** The caller's key is made in a state folder of its own. */
const env = { PATH: process.env.PATH, HOME: folder, XDG_STATE_HOME: folder };

export function launchBrowser() {
  const onPath = ["chromium", "chromium-browser", "google-chrome"]
    .flatMap((name) => process.env.PATH.split(delimiter).map((dir) => join(dir, name)))
    .find(existsSync);
  const executablePath = process.env.CHROMIUM ?? onPath;
  assert.ok(executablePath, "put chromium on PATH, or set CHROMIUM to its path");
  const args = [
    "--disable-gpu",
    "--disable-quic",
    // mDNS candidates would be announced on the local network.
    "--disable-features=WebRtcHideLocalIpsWithMdns",
    // For machines that have no other interface.
    "--allow-loopback-in-peer-connection",
  ];
  return chromium.launch({ executablePath, args });
}

/** A browser profile that ends with the test, which fails if a page left an error uncaught. */
export async function newProfile(t, browser, options) {
  const profile = await browser.newContext(options);
  profile.setDefaultTimeout(DEADLINE_MS);
  const errors = [];
  profile.on("weberror", (error) => errors.push(error.error()));
  t.after(async () => {
    await profile.close();
    assert.deepEqual(errors, []);
  });
  return profile;
}

/** Runs a client command, and returns what it printed. */
export async function keyrelay(...args) {
  const { stdout } = await promisify(execFile)(BINARY, args, { env, timeout: DEADLINE_MS });
  return stdout.trim();
}

/** Starts a client command that ends with the test. `out` and `log` hold what it has printed. */
export function startKeyrelay(t, ...args) {
  const child = Object.assign(spawn(BINARY, args, { env }), { out: "", log: "" });
  child.stdout.setEncoding("utf8").on("data", (text) => (child.out += text));
  child.stderr.setEncoding("utf8").on("data", (text) => (child.log += text));
  t.after(() => child.kill("SIGKILL"));
  return child;
}

/** The path of a file that is removed when the tests end. */
export function scratchPath(name) {
  return join(folder, name);
}

/** A page on the relay's origin that is not a host already. */
export async function blankPage(profile, { origin }) {
  const page = await profile.newPage();
  await page.goto(`${origin}/xrpc/_health`);
  return page;
}

export async function until(what, check) {
  for (const start = Date.now(); Date.now() - start < DEADLINE_MS; await sleep(25)) {
    if (await check()) return;
  }
  assert.fail(`timed out waiting until ${what}`);
}

/** A UDP socket that never answers. */
export async function silentUdp() {
  const socket = createSocket("udp4").bind(0, "127.0.0.1");
  await once(socket, "listening");
  return socket;
}

async function freePort(socket) {
  if (socket.listening === false) await once(socket, "listening");
  const { port } = socket.address();
  await once(socket.close(), "close");
  return port;
}

export class Relay {
  #child;
  #flags;

  static async start({ webrtc = true, flags = [] } = {}) {
    const relay = new Relay();
    relay.port = await freePort(createServer().listen(0, "127.0.0.1"));
    relay.origin = `http://localhost:${relay.port}`;
    const adminPort = await freePort(createServer().listen(0, "127.0.0.1"));
    relay.adminOrigin = `http://127.0.0.1:${adminPort}`;
    relay.#flags = [
      ...["--listen", `127.0.0.1:${relay.port}`, "--admin-listen", `127.0.0.1:${adminPort}`],
      ...["--plc-url", "http://127.0.0.1:1", "--workers", "1", ...flags],
      ...(webrtc ? ["--webrtc-listen", `127.0.0.1:${await freePort(await silentUdp())}`] : []),
    ];
    await relay.run();
    return relay;
  }

  async run() {
    const stdio = ["ignore", "ignore", "pipe"];
    const child = (this.#child = spawn(BINARY, ["serve", ...this.#flags], { env, stdio }));
    const kill = () => child.kill("SIGKILL");
    process.once("exit", kill);
    child.once("exit", () => process.off("exit", kill));
    let log = "";
    child.stderr.on("data", (text) => (log += text));
    await until("the relay listens", () => {
      assert.equal(child.exitCode, null, log);
      return log.includes("listening on");
    });
  }

  async stop(signal = "SIGKILL") {
    if (this.#child.kill(signal)) await once(this.#child, "exit");
  }

  /** Starts a request for a host. Node cannot resolve names under `localhost` everywhere. */
  open(url, { method = "GET", headers } = {}) {
    const { host, origin } = new URL(url);
    return request({
      host: "127.0.0.1",
      port: this.port,
      path: url.slice(origin.length),
      method,
      headers: { host, ...headers },
      agent: false,
      signal: AbortSignal.timeout(DEADLINE_MS),
    });
  }

  /** Rejects if the reply breaks off. A body that is a list is sent chunked. */
  async fetch(url, { body, ...options } = {}) {
    const outgoing = this.open(url, { method: body ? "POST" : "GET", ...options });
    if (Array.isArray(body)) body.forEach((piece) => outgoing.write(piece));
    outgoing.end(Array.isArray(body) ? undefined : body);
    const [response] = await once(outgoing, "response");
    const bytes = await buffer(response);
    return { status: response.statusCode, headers: response.headers, bytes, text: `${bytes}` };
  }

  /** A function that posts one kind of callback to a host, with a valid token. */
  async caller({ did, url }, name) {
    const token = await keyrelay("token", did, name, "--relay", this.origin);
    const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
    const call = (body) => this.fetch(url + MARKET + name, { headers, body });
    call.issuer = JSON.parse(Buffer.from(token.split(".")[1], "base64url")).iss;
    return call;
  }
}

/** A relay that ends with the test. */
export async function newRelay(t, options) {
  const relay = await Relay.start(options);
  t.after(() => relay.stop());
  return relay;
}

// Proving a key to a relay and coming back to it, which is the same for every kind of connection.

import { nextEvent } from "./exchange.js";
import { NONCE_BYTES, base64 } from "./key.js";

/** @import { Key } from "./key.js" */

/**
 * @typedef {object} Relay
 * @property {URL} url Where it is dialled.
 * @property {string} hostname What it calls itself.
 * @property {string} did Whom its tokens are addressed to.
 */

/**
 * An open link of either kind.
 *
 * @typedef {object} Link
 * @property {"webrtc" | "json"} transport
 * @property {string} url Where callers reach the host; without a final slash.
 * @property {AbortSignal} ended Aborts, with the reason, when the link is gone.
 */

const NONCE_METHOD = "com.fedproxy.temp.xrpc.getRegistrationNonce";
export const SUBSCRIBE_METHOD = "com.fedproxy.temp.xrpc.subscribe";

export const OPEN_DEADLINE_MS = 15_000;
export const HEARTBEAT_MS = 15_000;
const FIRST_BACKOFF_MS = 250;
/** Within the 8 s for which a relay holds requests for a host that has left. */
const MAX_BACKOFF_MS = 6000;
const STABLE_MS = 10_000;
const DEADLINE_MS = 15_000;
const MAX_REPLY_BYTES = 64 * 1024;

/** The relay has refused the host, and trying again would not help. */
export class RefusedError extends Error {
  /** @override */
  name = "RefusedError";
}

/**
 * Only its words tell a refusal that time may cure: a nonce lost in a restart, a clock that is
 * about to be set, or a busy relay.
 *
 * @param {string} reason
 */
export function refusal(reason) {
  const message = `the relay refused: ${reason}`;
  return /expired nonce|(nonce|token|is) expired|clock|too many|try again/.test(reason)
    ? new Error(message)
    : new RefusedError(message);
}

/**
 * @param {string | URL} address
 * @param {string} [hostname] Never asked of the relay, which could name another relay and pass the
 *   key proof on to it.
 * @returns {Relay}
 */
export function parseRelay(address, hostname) {
  const url = new URL(address);
  if (!/^https?:$/.test(url.protocol) || url.href !== `${url.origin}/`) {
    throw new TypeError("a relay's URL has only http or https, a name and a port");
  }
  const isLoopback = /^(127(\.\d+){3}|\[::1\])$/.test(url.hostname);
  hostname ??= isLoopback ? "localhost" : url.hostname.replace(/\.$/, "");
  hostname = hostname.toLowerCase();
  return { url, hostname, did: `did:web:${hostname}` };
}

/**
 * @param {Relay} relay
 * @param {string} target A path and query.
 */
export function openSocket(relay, target) {
  const address = new URL(target, relay.url);
  address.protocol = address.protocol.replace("http", "ws");
  return new WebSocket(address);
}

/** @typedef {{ state: "connecting" } | { state: "reconnecting", error: Error, delayMs: number }} Offline */

/**
 * Connects again and again, with back-off, until the signal aborts or a refusal is final.
 *
 * @param {(onOpen: () => void) => Promise<never>} hold Rejects with why its connection ended.
 * @param {(status: Offline) => void} report
 * @param {AbortSignal} signal
 * @returns {Promise<never>}
 */
export async function keepTrying(hold, report, signal) {
  report({ state: "connecting" });
  for (let ceilingMs = FIRST_BACKOFF_MS; ; ceilingMs = Math.min(2 * ceilingMs, MAX_BACKOFF_MS)) {
    let onlineSince = Infinity;
    const onOpen = () => (onlineSince = Math.min(onlineSince, performance.now()));
    const error = await hold(onOpen).catch((/** @type {Error} */ error) => error);
    signal.throwIfAborted();
    if (error instanceof RefusedError) throw error;
    if (performance.now() - onlineSince >= STABLE_MS) ceilingMs = FIRST_BACKOFF_MS;
    // Full jitter, so that the hosts of a restarted relay do not all come back at once.
    const delayMs = Math.random() * ceilingMs;
    report({ state: "reconnecting", error, delayMs });
    await pause(delayMs, signal);
  }
}

/**
 * @param {number} ms
 * @param {AbortSignal} signal
 */
export async function pause(ms, signal) {
  await nextEvent(signal, "abort", signal, Math.max(ms, 1)).catch(() => {});
  signal.throwIfAborted();
}

/**
 * Fetches a nonce and signs it.
 *
 * @param {Relay} relay
 * @param {Key} key
 * @param {{ audiences: string[], repo?: string }} claims
 * @param {AbortSignal} signal
 * @returns {Promise<URLSearchParams>} The query that opens one link.
 */
export async function register(relay, key, { audiences, repo }, signal) {
  const { response, text } = await post(new URL(`/xrpc/${NONCE_METHOD}`, relay.url), {
    headers: {
      authorization: `Bearer ${await key.token(relay.did, NONCE_METHOD)}`,
      "content-type": "application/json",
    },
    body: JSON.stringify({ key: key.did, signatures: [] }),
    signal,
  });
  if (!response.ok) throw unexpected(response, text);
  const nonce = parseJson(text)?.nonce;
  if (typeof nonce !== "string") throw new Error("the reply has no nonce; is this a relay?");
  const bytes = Uint8Array.from(atob(nonce), (char) => char.charCodeAt(0));
  if (bytes.length !== NONCE_BYTES) {
    throw new RefusedError(`the relay's nonce is not ${NONCE_BYTES} bytes, so it was not signed`);
  }
  const registration = {
    $type: "com.fedproxy.temp.xrpc.registration",
    key: key.did,
    nonce,
    signatures: [{ key: key.did, signature: base64(await key.signNonce(bytes)) }],
  };
  return new URLSearchParams([
    ["registration", JSON.stringify(registration)],
    ["did", key.did],
    ["service_auth", await key.token(relay.did, SUBSCRIBE_METHOD)],
    ...audiences.map((did) => ["audience", did]),
    ...(repo ? [["repo", repo]] : []),
  ]);
}

/**
 * Posts to the relay and reads its short reply, within a deadline.
 *
 * @param {URL} url
 * @param {{ headers: HeadersInit, body: string, signal: AbortSignal }} request
 */
export async function post(url, request) {
  const signal = AbortSignal.any([request.signal, AbortSignal.timeout(DEADLINE_MS)]);
  try {
    const response = await fetch(url, { ...request, method: "POST", redirect: "error", signal });
    const reader = response.body?.getReader();
    const decoder = new TextDecoder();
    let text = "";
    for (let read; (read = await reader?.read()) && !read.done;) {
      text += decoder.decode(read.value, { stream: true });
      if (text.length > MAX_REPLY_BYTES) await reader?.cancel();
    }
    return { response, text };
  } catch (cause) {
    request.signal.throwIfAborted();
    throw new Error("cannot reach the relay", { cause });
  }
}

/**
 * Only a relay's own refusal is final. A proxy before one that is down may answer with any status.
 *
 * @param {Response} response
 * @param {string} text Its body.
 */
export function unexpected({ status }, text) {
  const reason = parseJson(text)?.message;
  if (typeof reason !== "string") return new Error(`the relay answered ${status}`);
  if ([400, 401, 403, 413].includes(status)) return refusal(reason);
  return new Error(`the relay answered ${status}: ${reason}`);
}

/**
 * @param {string} text
 * @returns {Record<string, unknown> | undefined} Nothing unless the text is a JSON object.
 */
export function parseJson(text) {
  try {
    const value = JSON.parse(text);
    return typeof value === "object" && value !== null ? value : undefined;
  } catch {
    return undefined;
  }
}

// Proving a key to a relay, which is the same for every kind of link.

import { NONCE_BYTES, base64 } from "./key.js";

/** @import { Key } from "./key.js" */

/**
 * @typedef {object} Relay
 * @property {URL} url Where it is dialled.
 * @property {string} hostname What it calls itself.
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
  return /expired|clock|too many/.test(reason) ? new Error(message) : new RefusedError(message);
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
  return { url, hostname: hostname.toLowerCase() };
}

/**
 * Fetches a nonce and signs it.
 *
 * @param {Relay} relay
 * @param {Key} key
 * @param {string[]} audiences
 * @param {AbortSignal} signal
 * @returns {Promise<URLSearchParams>} The query that opens one link.
 */
export async function register(relay, key, audiences, signal) {
  const relayDid = `did:web:${relay.hostname}`;
  const { response, text } = await post(new URL(`/xrpc/${NONCE_METHOD}`, relay.url), {
    headers: {
      authorization: `Bearer ${await key.token(relayDid, NONCE_METHOD)}`,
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
    ["service_auth", await key.token(relayDid, SUBSCRIBE_METHOD)],
    ...audiences.map((did) => ["audience", did]),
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

// The json link: whole requests and replies as JSON frames on a WebSocket.

import {
  Budget,
  HeldBody,
  HttpError,
  MAX_BODY_BYTES,
  bodyPieces,
  byteString,
  bytesOf,
  discard,
  replyHeaders,
} from "./exchange.js";
import { HEARTBEAT_MS, SUBSCRIBE_METHOD, openSocket, parseJson, refusal } from "./register.js";

/** @import { Answer } from "./exchange.js" */
/** @import { Link, Relay } from "./register.js" */
/** @typedef {Record<string, unknown>} Frame */
/** @typedef {{ url: string, hasGate: boolean, answer: Answer, budget: Budget }} Host */

const KEEPALIVE_PATH = "/xrpc/com.publicdomainrelay.temp.keepalive.ping";
const POLICY_VIOLATION = 1008;
const UNSUPPORTED_DATA = 1003;
/** The link has no frame that cancels a request, so each has a deadline. */
const EXCHANGE_MS = 60_000;
/** Covers requests that the relay sent just before it changed links. */
const RETIRE_MS = 2000;
const MAX_OPEN_REQUESTS = 1024;
// A relay closes the link over a larger frame, and silently drops headers past these limits.
const MAX_FRAME_BYTES = 64 << 20;
const MAX_HEADERS = 64;
const MAX_HEADER_BYTES = 8 * 1024;
const MAX_HEADERS_BYTES = 32 * 1024;

const encoder = new TextEncoder();
const strictDecoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

/**
 * @param {object} options
 * @param {Relay} options.relay
 * @param {URLSearchParams} options.query
 * @param {Answer} options.answer
 * @param {number} options.deadlineMs For the link to open.
 * @param {AbortSignal} options.signal Closes the link.
 * @returns {Promise<Link & { retire: () => void }>} `retire` closes it once it is idle.
 */
export function openJsonLink({ relay, query, answer, deadlineMs, signal }) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const socket = openSocket(relay, `/xrpc/${SUBSCRIBE_METHOD}?${query}`);
    const life = new AbortController();
    const ended = life.signal;
    /** @param {string} why */
    const end = (why) => life.abort(new Error(why));
    signal.addEventListener("abort", () => life.abort(signal.reason), { signal: ended });

    /** @type {Host | undefined} */
    let host;
    let open = 0;
    const deadline = setTimeout(end, deadlineMs, "the relay did not answer in time");
    // A page can neither see nor send pings, but a write makes TCP find out that the relay is gone.
    const heartbeat = setInterval(() => host && socket.send(encode("heartbeat", {})), HEARTBEAT_MS);
    ended.addEventListener("abort", () => {
      clearTimeout(deadline);
      clearInterval(heartbeat);
      socket.close(1000);
      reject(ended.reason);
    });

    socket.onclose = ({ code, reason }) => {
      if (code === POLICY_VIOLATION) life.abort(refusal(reason));
      else end(`the WebSocket closed: ${reason || code}`);
    };
    socket.onmessage = async ({ data }) => {
      const frame = (typeof data === "string" && parseJson(data)) || {};
      if (!host && isKind(frame, "registered")) {
        if (!/^[a-z\d-]+$/i.test(asText(frame.subdomain))) return end("the relay gave no name");
        const { protocol, port } = relay.url;
        const url = `${protocol}//${frame.subdomain}.${relay.hostname}${port && `:${port}`}`;
        host = { url, hasGate: frame.gate === true, answer, budget: new Budget() };
        clearTimeout(deadline);
        resolve({ transport: "json", url, ended, retire });
      } else if (host && isKind(frame, "request")) {
        open++;
        const reply = await replyTo(frame, host, open > MAX_OPEN_REQUESTS, ended);
        open--;
        send(reply);
      } else if (host && isKind(frame, "subscribe")) {
        const { subscriptionId } = frame;
        const reason = "a browser host has no streams";
        send(encode("subscriptionClose", { subscriptionId, code: UNSUPPORTED_DATA, reason }));
      }
    };

    /** @param {string} frame */
    function send(frame) {
      if (socket.bufferedAmount > 2 * MAX_FRAME_BYTES) end("the relay does not read the replies");
      if (!ended.aborted) socket.send(frame);
    }

    function retire() {
      const check = () => (open > 0 && !ended.aborted ? retire() : end("the link was replaced"));
      setTimeout(check, RETIRE_MS);
    }
  });
}

/**
 * The `#response` frame for a `#request` frame. Never rejects.
 *
 * @param {Frame} frame
 * @param {Host} host
 * @param {boolean} isBusy
 * @param {AbortSignal} ended
 */
async function replyTo(frame, host, isBusy, ended) {
  const { requestId, path } = frame;
  if (path === KEEPALIVE_PATH) return encode("response", { requestId, status: 204 });

  const exchange = new AbortController();
  const { signal } = exchange;
  const abort = () => exchange.abort(ended.reason);
  ended.addEventListener("abort", abort);
  const timer = setTimeout(() => {
    exchange.abort(new HttpError(504, "HostTimeout", "the handler did not finish within 60 s"));
  }, EXCHANGE_MS);
  const body = new HeldBody(host.budget);
  try {
    if (isBusy) throw new HttpError(503, "HostBusy", "the host has too many open requests");
    const request = decodeRequest(frame, host, body);
    const response = await host.answer({ ...request, signal });
    return await encodeReply(frame, response, host.budget, signal);
  } catch (error) {
    exchange.abort(error);
    const failure = error instanceof HttpError ? error : badReply("the host's reply broke off");
    return await encodeReply(
      frame,
      failure.toResponse(),
      new Budget(),
      new AbortController().signal,
    );
  } finally {
    clearTimeout(timer);
    ended.removeEventListener("abort", abort);
    body.release();
  }
}

/**
 * @param {Frame} frame
 * @param {Host} host
 * @param {HeldBody} body Is filled.
 */
function decodeRequest(frame, { url, hasGate }, body) {
  const path = asText(frame.path);
  if (!path.startsWith("/")) throw new HttpError(400, "InvalidRequest", "the path is malformed");
  const query = new URLSearchParams(asPairs(frame.params)).toString();

  /** @type {[string, string][]} */
  const headers = [];
  for (const [name, value] of asPairs(frame.headers)) {
    // A relay with no gate passes on whatever a caller wrote.
    if (!hasGate && /^x[-_]relay[-_]/i.test(name)) continue;
    headers.push([name.toLowerCase(), byteString(encoder.encode(value))]);
  }

  // Older relays send only the parsed body.
  const text = asText(frame.rawBody ?? (frame.body == null ? "" : JSON.stringify(frame.body)));
  body.append(encoder.encode(text));
  const declared = headers.find(([name]) => name === "content-length")?.[1];
  // Other relays replace the bytes that are not UTF-8.
  if (declared && Number(declared) !== body.bytes.length && text.includes("\ufffd")) {
    throw new HttpError(422, "UnsupportedByHost", cannotCarry("a body that is not UTF-8"));
  }
  const target = query ? `${path}?${query}` : path;
  return { method: asText(frame.method), url: url + target, headers, body: body.bytes };
}

/**
 * @param {Frame} request
 * @param {Response} response
 * @param {Budget} budget
 * @param {AbortSignal} signal
 */
async function encodeReply({ requestId, method }, response, budget, signal) {
  const body = new HeldBody(budget);
  try {
    signal.throwIfAborted();
    const isHead = method === "HEAD";
    // Left out, the type would mean JSON.
    const { "content-type": contentType = "application/octet-stream", ...headers } = encodeHeaders(
      replyHeaders(response, isHead),
    );
    if (!isHead) await collect(response, body, signal);
    // As a string, even JSON reaches the caller byte for byte.
    const text = decodeUtf8(body.bytes, "a body");
    const { status } = response;
    const frame = encode("response", { requestId, status, contentType, headers, body: text });
    if (3 * frame.length > MAX_FRAME_BYTES && encoder.encode(frame).length > MAX_FRAME_BYTES) {
      throw badReply(cannotCarry("a body that is over 64 MiB as a frame"));
    }
    return frame;
  } finally {
    body.release();
    discard(response);
  }
}

/**
 * @param {Response} response
 * @param {HeldBody} body Is filled.
 * @param {AbortSignal} signal
 */
async function collect(response, body, signal) {
  for await (const piece of bodyPieces(response, signal)) {
    if (body.bytes.length + piece.length > MAX_BODY_BYTES) {
      throw badReply(cannotCarry("a body over 32 MiB"));
    }
    try {
      body.append(piece);
    } catch {
      // Not a 503, which would say that the handler has not run.
      throw badReply("the host holds too many bodies to send this reply");
    }
  }
}

/** @param {[string, string][]} fields */
function encodeHeaders(fields) {
  const total = fields.reduce((sum, [name, value]) => sum + name.length + value.length, 0);
  const hasLongValue = fields.some(([, value]) => value.length > MAX_HEADER_BYTES);
  if (fields.length > MAX_HEADERS || hasLongValue || total > MAX_HEADERS_BYTES) {
    throw badReply(cannotCarry("more than 64 headers, 8 KiB in one or 32 KiB in all"));
  }
  return Object.fromEntries(
    fields.map(([name, value]) => [name, decodeUtf8(bytesOf(value), "a header")]),
  );
}

/**
 * @param {Uint8Array} bytes
 * @param {string} what
 */
function decodeUtf8(bytes, what) {
  try {
    return strictDecoder.decode(bytes);
  } catch {
    throw badReply(cannotCarry(`${what} that is not UTF-8`));
  }
}

/** @param {string} what */
function cannotCarry(what) {
  return `the host is on the json link, which cannot carry ${what}`;
}

/** @param {string} message */
function badReply(message) {
  return new HttpError(502, "BadHostResponse", message);
}

/**
 * @param {string} kind
 * @param {Frame} members
 */
function encode(kind, members) {
  return JSON.stringify({ $type: `${SUBSCRIBE_METHOD}#${kind}`, ...members });
}

/**
 * @param {Frame} frame
 * @param {string} kind
 */
function isKind(frame, kind) {
  return frame.$type === `${SUBSCRIBE_METHOD}#${kind}`;
}

/** @param {unknown} value */
function asText(value) {
  return typeof value === "string" ? value : "";
}

/**
 * @param {unknown} object
 * @returns {[string, string][]}
 */
function asPairs(object) {
  return Object.entries(object ?? {}).filter(([, value]) => typeof value === "string");
}

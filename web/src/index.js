// Gives a page a public URL on a keyrelay, and keeps it there.

import { HttpError, discard } from "./exchange.js";
import { openJsonLink } from "./json-link.js";
import {
  OPEN_DEADLINE_MS,
  RefusedError,
  keepTrying,
  parseRelay,
  pause,
  register,
} from "./register.js";
import { openWebrtcLink } from "./webrtc-link.js";

export { openEvents } from "./events.js";
export { loadKey, temporaryKey } from "./key.js";
export { RefusedError };

/** @import { Incoming } from "./exchange.js" */
/** @import { Link } from "./register.js" */
/** @typedef {import("./key.js").Key} Key */
/** @typedef {import("./events.js").Events} Events */
/** @typedef {import("./events.js").EventsOptions} EventsOptions */
/** @typedef {import("./events.js").EventsStatus} EventsStatus */
/** @typedef {import("./events.js").Notice} Notice */
/** @typedef {import("./events.js").Subscription} Subscription */
/** @typedef {import("./events.js").Watch} Watch */
/** @typedef {(request: Request) => Response | Promise<Response>} Handler */

/**
 * `fallback` says why a host that would rather use WebRTC is on the json link. A stopped host has
 * an `error` unless it was told to stop.
 *
 * @typedef {{ state: "connecting" }
 *   | { state: "online", transport: "webrtc" | "json", url: string, fallback?: Error }
 *   | { state: "reconnecting", error: Error, delayMs: number }
 *   | { state: "stopped", error?: Error }} Status
 */

/**
 * @typedef {object} Options
 * @property {string | URL} relay Such as `https://relay.example.com`.
 * @property {Key} key
 * @property {Handler} handler
 * @property {"auto" | "webrtc" | "json"} [transport] `auto`, the default, prefers WebRTC.
 * @property {string[]} [audiences] The DIDs that a callback's token may be for; by default the
 *   key's own. With none, callbacks that the relay cannot judge arrive too, unstamped.
 * @property {string} [repo] The repo that binds the key, for a relay that admits by operator.
 * @property {string} [relayHostname] The relay's `--hostname`, if `relay` uses another name.
 * @property {number} [webrtcRetryMs] How long `auto` first stays on json before it tries WebRTC
 *   again; 30 s by default.
 * @property {(status: Status) => void} [onStatus]
 * @property {AbortSignal} [signal] Stops the host, as `close` does.
 */

/**
 * @typedef {object} Listener
 * @property {string} url Where callers reach the handler; without a final slash.
 * @property {() => void} close Leaves the relay and aborts the open requests.
 * @property {Promise<void>} closed Resolves after `close`; rejects on a final refusal.
 */

const WEBRTC_TRIAL_MS = 4000;
/** It takes some 10 s just to find out that a WebRTC link is dead. */
const BRIEF_WEBRTC_MS = 30_000;
const WEBRTC_RETRY_MS = 30_000;
const MAX_WEBRTC_RETRY_MS = 600_000;

/**
 * Registers the key with a relay and hands each request for its URL to the handler. Resolves when
 * the first link is open. Keeps reconnecting until it is closed or gets a {@link RefusedError}.
 *
 * @param {Options} options
 * @returns {Promise<Listener>}
 */
export function listen(options) {
  return new Promise((resolve, reject) => {
    const stopping = new AbortController();
    const signal = AbortSignal.any([stopping.signal, ...(options.signal ? [options.signal] : [])]);
    const dialer = new Dialer(options, signal);

    /** @param {Status} status */
    function report(status) {
      if (status.state === "online") {
        resolve({ url: status.url, close: () => stopping.abort(), closed });
      }
      // Apart from the loop, so that a callback that throws cannot end the host.
      queueMicrotask(() => options.onStatus?.(status));
    }

    /** @type {Promise<void>} */
    const closed = stayOnline(dialer, report, signal).catch((error) => {
      reject(error);
      if (signal.aborted) return report({ state: "stopped" });
      stopping.abort(error);
      report({ state: "stopped", error });
      throw error;
    });
    // An application may watch `onStatus` instead.
    closed.catch(() => {});
  });
}

/**
 * @param {Dialer} dialer
 * @param {(status: Status) => void} report
 * @param {AbortSignal} signal
 * @returns {Promise<never>}
 */
function stayOnline(dialer, report, signal) {
  /** @param {() => void} onOpen */
  const hold = (onOpen) =>
    dialer.holdLink(({ transport, url }, fallback) => {
      onOpen();
      report({ state: "online", transport, url, fallback });
    });
  return keepTrying(hold, report, signal);
}

/** Chooses between the links, and remembers how WebRTC has fared. */
class Dialer {
  #transport;
  #linkOptions;
  #register;
  #firstRetryMs;
  #retryMs;
  #webrtcDueAt = 0;
  #briefLinks = 0;
  /** @type {Error | undefined} */
  #webrtcFailure;

  /**
   * @param {Options} options
   * @param {AbortSignal} signal
   */
  constructor(options, signal) {
    const { key, handler, transport = "auto", webrtcRetryMs = WEBRTC_RETRY_MS } = options;
    if (!key?.did) throw new TypeError("key must come from loadKey() or temporaryKey()");
    if (typeof handler !== "function") throw new TypeError("handler must be a function");
    if (!["auto", "webrtc", "json"].includes(transport)) {
      throw new TypeError('transport must be "auto", "webrtc" or "json"');
    }
    if (!(webrtcRetryMs > 0)) throw new RangeError("webrtcRetryMs must be above 0");
    const relay = parseRelay(options.relay, options.relayHostname);
    /** @param {Incoming} incoming */
    const answer = (incoming) => callHandler(handler, incoming);
    this.#transport = transport;
    this.#linkOptions = { relay, answer, signal, deadlineMs: OPEN_DEADLINE_MS };
    const claims = { audiences: options.audiences ?? [key.did], repo: options.repo };
    // A page cannot read why a WebSocket was refused, and would try again for ever.
    if (![...claims.audiences, claims.repo ?? key.did].every((did) => /^did:[a-z]+:./.test(did))) {
      throw new TypeError("repo and audiences must be DIDs, such as did:plc:…");
    }
    /** @param {AbortSignal} until */
    this.#register = (until) => register(relay, key, claims, until);
    this.#retryMs = this.#firstRetryMs = webrtcRetryMs;
  }

  /**
   * Opens a link and holds it, or a better one that replaces it. Rejects with why it ended.
   *
   * @param {(link: Link, fallback?: Error) => void} onLink
   * @returns {Promise<never>}
   */
  async holdLink(onLink) {
    const { signal } = this.#linkOptions;
    let link;
    if (this.#transport === "webrtc") {
      link = await openWebrtcLink({ ...this.#linkOptions, query: await this.#register(signal) });
    } else if (this.#transport === "auto" && performance.now() >= this.#webrtcDueAt) {
      link = await this.#tryWebrtc(await this.#register(signal));
    }
    link ??= await this.#holdJson(onLink);

    onLink(link);
    const since = performance.now();
    await aborted(link.ended);
    this.#briefLinks = performance.now() - since < BRIEF_WEBRTC_MS ? this.#briefLinks + 1 : 0;
    if (this.#briefLinks === 0) this.#retryMs = this.#firstRetryMs;
    // One may be a restart. A path that keeps connecting and failing is as bad as a blocked one.
    if (this.#briefLinks > 1) this.#postponeWebrtc(link.ended.reason);
    throw link.ended.reason;
  }

  /**
   * Serves on the json link until a WebRTC link is open, and returns that.
   *
   * @param {(link: Link, fallback?: Error) => void} onLink
   */
  async #holdJson(onLink) {
    const query = await this.#register(this.#linkOptions.signal);
    const link = await openJsonLink({ ...this.#linkOptions, query });
    onLink(link, this.#webrtcFailure);
    if (this.#transport === "json") await aborted(link.ended);
    for (;;) {
      await pause(this.#webrtcDueAt - performance.now(), link.ended);
      const better = await this.#register(link.ended).then(
        (query) => this.#tryWebrtc(query),
        (error) => this.#postponeWebrtc(error),
      );
      if (better) {
        link.retire();
        return better;
      }
    }
  }

  /**
   * Even a refusal only leads to json, where it is repeated if it was about the key.
   *
   * @param {URLSearchParams} query
   */
  #tryWebrtc(query) {
    const opening = openWebrtcLink({ ...this.#linkOptions, query, deadlineMs: WEBRTC_TRIAL_MS });
    return opening.catch((error) => this.#postponeWebrtc(error));
  }

  /**
   * @param {Error} failure
   * @returns {undefined}
   */
  #postponeWebrtc(failure) {
    this.#webrtcFailure = failure;
    this.#webrtcDueAt = performance.now() + this.#retryMs;
    this.#retryMs = Math.min(2 * this.#retryMs, MAX_WEBRTC_RETRY_MS);
  }
}

/**
 * Always gives a response, and does not outwait the request's signal.
 *
 * @param {Handler} handler
 * @param {Incoming} incoming
 * @returns {Promise<Response>}
 */
async function callHandler(handler, incoming) {
  const { signal } = incoming;
  let request;
  try {
    request = toRequest(incoming);
  } catch {
    const why = "a browser's Request cannot hold this method, header or body";
    return new HttpError(422, "UnsupportedByHost", why).toResponse();
  }
  const failed = () =>
    new HttpError(500, "InternalError", "the host's handler failed").toResponse();
  const answer = async () => {
    try {
      const response = await handler(request);
      const isUsable = response instanceof Response && response.status !== 0;
      if (!isUsable || response.bodyUsed || response.body?.locked) {
        throw new TypeError("the handler must return a Response that can be read");
      }
      if (signal.aborted) discard(response);
      return response;
    } catch (error) {
      // The caller is a stranger, so the details go to the console only.
      if (!signal.aborted) console.error("keyrelay: the handler failed:", error);
      return failed();
    }
  };
  return Promise.race([aborted(signal).then(failed), answer()]);
}

/** @param {Incoming} incoming */
function toRequest({ method, url, headers: fields, body, signal }) {
  const headers = new Headers(fields);
  const request = new Request(url, { method, headers, body: body.length ? body : null, signal });
  // A Request drops the headers that a page may not send, such as `host`, `cookie` and `origin`.
  return Object.defineProperty(request, "headers", { value: headers });
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
function aborted(signal) {
  return new Promise((resolve) => {
    if (signal.aborted) resolve();
    else signal.addEventListener("abort", () => resolve());
  });
}

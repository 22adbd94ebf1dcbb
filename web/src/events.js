// Publishing and watching events over a relay's event channel.

import {
  HEARTBEAT_MS,
  OPEN_DEADLINE_MS,
  RefusedError,
  keepTrying,
  openSocket,
  parseJson,
  parseRelay,
  refusal,
} from "./register.js";
import { Watching } from "./watching.js";

/** @import { Key } from "./key.js" */
/** @import { Offline } from "./register.js" */
/** @typedef {Record<string, unknown>} Frame */

/**
 * A stopped client has an `error` unless it was told to stop, and could.
 *
 * @typedef {Offline | { state: "online" } | { state: "stopped", error?: Error }} EventsStatus
 */

/**
 * @typedef {object} EventsOptions
 * @property {string | URL} relay Such as `https://relay.example.com`.
 * @property {Key} key
 * @property {boolean} [publish] Asks for the right to publish, to which the relay's admission
 *   policy applies.
 * @property {string} [repo] The DID of the repo that vouches for a publisher's key.
 * @property {string} [relayHostname] The relay's `--hostname`, if `relay` uses another name.
 * @property {(status: EventsStatus) => void} [onStatus]
 * @property {(error: RefusedError) => void} [onRefused] The relay has refused a declaration or an
 *   event. By default that goes to the console.
 * @property {AbortSignal} [signal] Stops at once, without sending what is queued.
 */

/**
 * @typedef {object} Subscription
 * @property {string} publisher A DID.
 * @property {string} event
 * @property {Record<string, unknown>} [filter] Members that an event's data must have, with equal
 *   values.
 * @property {unknown} [tag] Comes back with each event.
 * @property {boolean} [firstShot] Starts with the latest event, also after a reconnect.
 */

/**
 * `subscribed` comes again after each reconnect. At `missed`, events may have been lost: this
 * client or the publisher reconnected, or the watch was not read.
 *
 * @typedef {{ type: "subscribed" }
 *   | { type: "event", publisher: string, event: string, data: unknown, tag?: unknown }
 *   | { type: "missed" }} Notice
 */

/**
 * A remote subscription as a local stream, which throws a {@link RefusedError} if the relay says
 * no. `close`, or leaving a `for await` loop, unsubscribes.
 *
 * @typedef {AsyncIterableIterator<Notice> & { close: () => void }} Watch
 */

const METHOD = "dev.keyrelay.events";
const EVENT_NAME = /^[\w.:/-]{1,128}$/;
const DID = /^did:[a-z]+:[\w.:%-]{1,2048}$/;
const MAX_GUARD_DIDS = 256;
const NORMAL_CLOSURE = 1000;
const MESSAGE_TOO_BIG = 1009;
const GOODBYE_DEADLINE_MS = 15_000;
/** Past this many queued frames, a caller is made to wait. */
const QUEUE_FRAMES = 256;
/** For callers that do not wait. */
const MAX_QUEUE_FRAMES = 4096;
const MAX_BUFFERED_BYTES = 1 << 20;
/** A WebSocket has no event for when it has drained. */
const DRAIN_POLL_MS = 10;

/**
 * Keeps an event channel open, and declares and subscribes again after each reconnect. The result
 * can be used at once.
 *
 * @param {EventsOptions} options
 */
export function openEvents(options) {
  return new Events(options);
}

export class Events {
  #options;
  #relay;
  #stopping = new AbortController();
  #signal;
  /** @type {Map<string, string>} The frames that have been sent, by event. */
  #declarations = new Map();
  /** @type {Map<unknown, Watching>} */
  #watches = new Map();
  #nextId = 0;
  /** @type {{ frame: string, declares?: string, resolve: () => void, reject: (error: unknown) => void }[]} */
  #queue = [];
  /** @type {WebSocket | undefined} From the welcome until the goodbye. */
  #socket;
  /** Sends what the current socket has room for. */
  #flush = () => {};
  #isClosing = false;
  #maxFrameBytes = Infinity;

  /** @param {EventsOptions} options */
  constructor(options) {
    if (!options.key?.did) throw new TypeError("key must come from loadKey() or temporaryKey()");
    if (options.repo !== undefined) checkDid(options.repo, "repo");
    this.#options = options;
    this.#relay = parseRelay(options.relay, options.relayHostname);
    this.#signal = AbortSignal.any([
      this.#stopping.signal,
      ...(options.signal ? [options.signal] : []),
    ]);
    /**
     * Resolves after `close`. Rejects on a final refusal, or if the channel broke while closing
     * and events may be lost.
     *
     * @readonly
     * @type {Promise<void>}
     */
    this.closed = this.#run();
    // An application may watch `onStatus` instead.
    this.closed.catch(() => {});
  }

  /**
   * Declares an event as public, or for the DIDs in `guard` only. Declaring it again changes that.
   *
   * @param {string} event
   * @param {{ guard?: string[] }} [options]
   */
  async declare(event, options = {}) {
    checkName(event);
    // Taken for options, a bare list would make the event public.
    if (Array.isArray(options)) throw new TypeError("a guard is given as { guard: [...] }");
    const { guard } = options;
    if (guard !== undefined && !(Array.isArray(guard) && guard.length <= MAX_GUARD_DIDS)) {
      throw new TypeError(`guard must be a list of at most ${MAX_GUARD_DIDS} DIDs`);
    }
    guard?.forEach((did) => checkDid(did, "each member of a guard"));
    return this.#enqueue({ type: "declare", event, guard }, event);
  }

  /**
   * Queues an event, waiting while the queue is full.
   *
   * @param {string} event
   * @param {unknown} data Anything that `JSON.stringify` takes.
   */
  async publish(event, data) {
    checkName(event);
    return this.#enqueue({ type: "publish", event, data });
  }

  /**
   * Starts to watch. On a channel that is closing, the watch simply ends.
   *
   * @param {Subscription} subscription
   * @returns {Watch}
   */
  subscribe(subscription) {
    checkDid(subscription.publisher, "publisher");
    checkName(subscription.event);
    const id = this.#nextId++;
    const watching = new Watching(id, subscription, () => {
      if (this.#watches.delete(id)) this.#socket?.send(watching.frames.unsubscribe);
    });
    if (this.#isClosing) {
      this.closed.then(
        () => watching.end(),
        (error) => watching.end(error),
      );
    } else {
      this.#watches.set(id, watching);
      this.#send(watching.frames.subscribe);
    }
    return watching;
  }

  /**
   * Sends what is queued, reconnecting if need be, and waits until the relay has handled it.
   *
   * @returns {Promise<void>} The same as `closed`.
   */
  close() {
    if (!this.#isClosing && !this.#socket && this.#queue.length === 0) this.#stopping.abort();
    this.#isClosing = true;
    this.#flush();
    return this.closed;
  }

  /**
   * @param {Frame} members
   * @param {string} [declares]
   * @returns {Promise<void>}
   */
  #enqueue(members, declares) {
    return new Promise((resolve, reject) => {
      if (this.#isClosing || this.#signal.aborted) throw closedError();
      if (this.#queue.length >= MAX_QUEUE_FRAMES) {
        throw new Error("too many events are queued; await publish() to keep pace with the relay");
      }
      const frame = JSON.stringify(members);
      if (this.#queue.push({ frame, declares, resolve, reject }) <= QUEUE_FRAMES) resolve();
      this.#flush();
    });
  }

  /** @param {EventsStatus} status */
  #report(status) {
    // Apart from the loop, so that a callback that throws cannot end the client.
    queueMicrotask(() => this.#options.onStatus?.(status));
  }

  async #run() {
    const reason = await keepTrying(
      (onOpen) => this.#hold(onOpen),
      (status) => this.#report(status),
      this.#signal,
    ).catch((/** @type {Error} */ error) => error);
    const error =
      this.#signal.aborted && !(reason instanceof UnconfirmedError) ? undefined : reason;
    this.#isClosing = true;
    for (const { reject } of this.#queue.splice(0)) reject(error ?? closedError());
    for (const watching of this.#watches.values()) watching.end(error);
    this.#watches.clear();
    this.#report(error ? { state: "stopped", error } : { state: "stopped" });
    if (error) throw error;
  }

  /**
   * Opens a channel and holds it. Rejects with why it ended.
   *
   * @param {() => void} onOpen
   * @returns {Promise<never>}
   */
  async #hold(onOpen) {
    const { key, publish, repo } = this.#options;
    const token = await key.token(this.#relay.did, METHOD);
    this.#signal.throwIfAborted();
    const socket = openSocket(this.#relay, "/events");
    const life = new AbortController();
    const ended = life.signal;
    /** @param {string} why */
    const end = (why) => life.abort(new Error(why));
    this.#signal.addEventListener("abort", () => life.abort(), { signal: ended });

    let isWelcome = false;
    let mayLoseEvents = false;
    let drainTimer = 0;
    let deadline = setTimeout(end, OPEN_DEADLINE_MS, "the relay did not answer in time");
    // A write makes TCP find out that the relay is gone, and repeating a subscription is harmless.
    const heartbeat = setInterval(() => {
      const [watching] = this.#watches.values();
      if (watching) this.#socket?.send(watching.frames.subscribe);
    }, HEARTBEAT_MS);

    this.#flush = () => {
      if (this.#socket !== socket) return;
      clearTimeout(drainTimer);
      while (
        this.#queue.length > 0 &&
        socket.readyState === WebSocket.OPEN &&
        socket.bufferedAmount < MAX_BUFFERED_BYTES
      ) {
        const [{ frame, declares }] = this.#queue.splice(0, 1);
        if (this.#send(frame)) {
          if (declares) this.#declarations.set(declares, frame);
          else mayLoseEvents = true;
        }
        this.#queue[QUEUE_FRAMES - 1]?.resolve();
      }
      if (this.#queue.length > 0) {
        drainTimer = setTimeout(this.#flush, DRAIN_POLL_MS);
      } else if (this.#isClosing) {
        socket.send(JSON.stringify({ type: "goodbye" }));
        this.#socket = undefined;
        deadline = setTimeout(end, GOODBYE_DEADLINE_MS, "the relay did not answer the goodbye");
      }
    };

    socket.onopen = () =>
      socket.send(JSON.stringify({ type: "hello", token, publish: Boolean(publish), repo }));
    socket.onclose = ({ code, reason }) => {
      if (code === NORMAL_CLOSURE && !this.#socket) mayLoseEvents = false;
      if (code === MESSAGE_TOO_BIG) end("an event is over the relay's size limit");
      else end(`the WebSocket closed: ${reason || code}`);
    };
    socket.onmessage = (message) => {
      for (const line of typeof message.data === "string" ? message.data.split("\n") : []) {
        const frame = (line && parseJson(line)) || {};
        if (ended.aborted) return;
        if (isWelcome) {
          this.#take(frame, line.length, message);
        } else if (frame.type === "welcome") {
          isWelcome = true;
          this.#maxFrameBytes = Number(frame.maxFrame);
          clearTimeout(deadline);
          onOpen();
          this.#resume(socket);
        } else if (typeof frame.message === "string") {
          life.abort(refusal(frame.message));
        } else {
          end("the relay's first frame is malformed");
        }
      }
    };

    return new Promise((_, reject) => {
      ended.addEventListener("abort", () => {
        clearTimeout(deadline);
        clearTimeout(drainTimer);
        clearInterval(heartbeat);
        this.#socket = undefined;
        socket.close(NORMAL_CLOSURE);
        if (this.#isClosing && this.#queue.length === 0) {
          this.#stopping.abort(mayLoseEvents ? new UnconfirmedError(ended.reason) : undefined);
        }
        reject(ended.reason);
      });
    });
  }

  /**
   * Refuses a frame that is too large as the relay would, but without losing the channel.
   *
   * @param {string} frame
   */
  #send(frame) {
    // A UTF-16 unit takes at most three bytes.
    const limit = this.#maxFrameBytes;
    if (frame.length * 3 > limit && new Blob([frame]).size > limit) {
      const { type: of, event, tag } = JSON.parse(frame);
      const message = `it is over the relay's limit of ${limit} bytes`;
      this.#take({ type: "refused", of, event, tag, message }, 0, {});
      return false;
    }
    this.#socket?.send(frame);
    return true;
  }

  /** @param {WebSocket} socket Has just been welcomed. */
  #resume(socket) {
    this.#socket = socket;
    for (const frame of this.#declarations.values()) socket.send(frame);
    for (const watching of this.#watches.values()) {
      watching.isAcknowledged = false;
      this.#send(watching.frames.subscribe);
    }
    this.#report({ state: "online" });
    this.#flush();
  }

  /**
   * @param {Frame} frame
   * @param {number} chars Its length.
   * @param {object} message What it came in.
   */
  #take(frame, chars, message) {
    const watching = this.#watches.get(frame.tag);
    if (frame.type !== "refused") return watching?.take(frame, chars, message);
    const error = new RefusedError(`the relay refused ${frame.event}: ${frame.message}`);
    if (frame.of === "declare" || frame.of === "publish") {
      const { onRefused = (error) => console.error("keyrelay:", error) } = this.#options;
      queueMicrotask(() => onRefused(error));
    }
    this.#watches.delete(frame.tag);
    watching?.end(error);
  }
}

/** The channel broke before the relay had answered the goodbye. */
class UnconfirmedError extends Error {
  /** @param {Error} cause */
  constructor(cause) {
    super(`the last events may be lost: ${cause.message}`, { cause });
  }
}

function closedError() {
  return new Error("the event channel has closed");
}

/**
 * A relay closes the channel over a frame that it cannot route, and would do so on each reconnect.
 *
 * @param {unknown} event
 */
function checkName(event) {
  if (typeof event !== "string" || !EVENT_NAME.test(event)) {
    throw new TypeError("an event's name has 1 to 128 characters from A-Z a-z 0-9 . _ : / -");
  }
}

/**
 * @param {unknown} did
 * @param {string} what
 */
function checkDid(did, what) {
  if (typeof did !== "string" || !DID.test(did)) throw new TypeError(`${what} must be a DID`);
}

// What both links share: requests, replies, failures and the memory that bodies hold.

/**
 * A request as a link received it. Header values hold one byte per character.
 *
 * @typedef {object} Incoming
 * @property {string} method
 * @property {string} url
 * @property {[string, string][]} headers Names are in lower case.
 * @property {Uint8Array<ArrayBuffer>} body
 * @property {AbortSignal} signal
 */

/** @typedef {(request: Incoming) => Promise<Response>} Answer Never rejects. */

/** The largest body that is held in memory. */
export const MAX_BODY_BYTES = 32 << 20;
/** They describe a connection or its framing, which are the link's own business. */
const HOP_BY_HOP = ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];

/** A failure that the client answers by itself, in the relay's format. */
export class HttpError extends Error {
  /**
   * @param {number} status
   * @param {string} name
   * @param {string} message
   */
  constructor(status, name, message) {
    super(message);
    this.status = status;
    this.name = name;
  }

  toResponse() {
    const headers = new Headers({ "access-control-allow-origin": "*" });
    if (this.status === 503) headers.set("retry-after", "1");
    const body = { error: this.name, message: this.message };
    return Response.json(body, { status: this.status, headers });
  }
}

/** The memory that all of a link's exchanges may hold together. */
export class Budget {
  free = 4 * MAX_BODY_BYTES;
}

/** A body that is charged to a budget as its bytes arrive. */
export class HeldBody {
  #budget;
  #buffer = new Uint8Array();
  #length = 0;

  /** @param {Budget} budget */
  constructor(budget) {
    this.#budget = budget;
  }

  get bytes() {
    return this.#buffer.subarray(0, this.#length);
  }

  /** @param {Uint8Array} piece */
  append(piece) {
    const length = this.#length + piece.length;
    if (length > MAX_BODY_BYTES) throw tooLarge();
    if (length > this.#buffer.length) {
      const capacity = Math.min(Math.max(length, 2 * this.#buffer.length), MAX_BODY_BYTES);
      const growth = capacity - this.#buffer.length;
      if (growth > this.#budget.free) {
        throw new HttpError(503, "HostBusy", "the host holds too many bodies already");
      }
      const grown = new Uint8Array(capacity);
      grown.set(this.bytes);
      this.#budget.free -= growth;
      this.#buffer = grown;
    }
    this.#buffer.set(piece, this.#length);
    this.#length = length;
  }

  release() {
    this.#budget.free += this.#buffer.length;
    this.#buffer = new Uint8Array();
    this.#length = 0;
  }
}

/**
 * The headers of a reply that a link passes on.
 *
 * @param {Response} response
 * @param {boolean} isHead
 */
export function replyHeaders(response, isHead) {
  const dropped = [...HOP_BY_HOP];
  if (!isHead) dropped.push("content-length");
  // `fetch` decompresses a body but leaves the header.
  if (response.type !== "default") dropped.push("content-encoding");
  return [...response.headers].filter(([name]) => !dropped.includes(name));
}

/**
 * Reads a reply's body, and cancels it if the signal aborts or the consumer stops.
 *
 * @param {Response} response
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Uint8Array<ArrayBuffer>>}
 */
export async function* bodyPieces({ body }, signal) {
  if (!body) return;
  const reader = body.getReader();
  const cancel = () => void reader.cancel(signal.reason).catch(() => {});
  signal.addEventListener("abort", cancel);
  try {
    signal.throwIfAborted();
    for (;;) {
      const { done, value } = await reader.read();
      // A cancelled stream reads as one that has ended.
      signal.throwIfAborted();
      if (done) return;
      if (!(value instanceof Uint8Array)) throw new TypeError("a body must yield Uint8Arrays");
      yield value;
    }
  } finally {
    signal.removeEventListener("abort", cancel);
    cancel();
  }
}

/**
 * Tells a reply's source that nobody will read it.
 *
 * @param {Response} response
 */
export function discard({ body }) {
  if (body && !body.locked) body.cancel().catch(() => {});
}

/**
 * Waits for an event. Rejects when the signal aborts or the deadline passes.
 *
 * @param {EventTarget} target
 * @param {string} type
 * @param {AbortSignal} signal
 * @param {number} [deadlineMs]
 * @returns {Promise<void>}
 */
export function nextEvent(target, type, signal, deadlineMs) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const timer = deadlineMs && setTimeout(() => fail(new Error("timed out")), deadlineMs);
    const onAbort = () => fail(signal.reason);
    function onEvent() {
      stop();
      resolve();
    }
    /** @param {unknown} error */
    function fail(error) {
      stop();
      reject(error);
    }
    function stop() {
      clearTimeout(timer);
      target.removeEventListener(type, onEvent);
      signal.removeEventListener("abort", onAbort);
    }
    target.addEventListener(type, onEvent);
    signal.addEventListener("abort", onAbort);
  });
}

/**
 * One character per byte, as `Headers` wants. `TextDecoder`'s "latin1" is really windows-1252.
 *
 * @param {Uint8Array} bytes
 */
export function byteString(bytes) {
  return [...slices(bytes, 4096)].map((piece) => String.fromCharCode(...piece)).join("");
}

/** @param {string} text One byte per character. */
export function bytesOf(text) {
  return Uint8Array.from(text, (char) => char.charCodeAt(0));
}

/**
 * @template {ArrayBufferLike} T
 * @param {Uint8Array<T>} bytes
 * @param {number} size
 */
export function* slices(bytes, size) {
  for (let start = 0; start < bytes.length; start += size)
    yield bytes.subarray(start, start + size);
}

export function tooLarge() {
  return new HttpError(413, "PayloadTooLarge", "a browser host takes bodies of up to 32 MiB");
}

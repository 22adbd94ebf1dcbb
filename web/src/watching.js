// One subscription of the event channel, as a local stream.

/** @import { Frame, Notice, Subscription } from "./events.js" */

/** A page cannot make a WebSocket wait, so this is all the slack that a slow reader has. */
const MAX_UNREAD_CHARS = 4 << 20;

/** One subscription, and the notices that have not been read. */
export class Watching {
  /** On the current socket. Later acknowledgements only answer heartbeats. */
  isAcknowledged = false;
  #stamp;
  #withdraw;
  /** @type {{ run: unknown, seq: unknown } | undefined} The last that was seen. */
  #position;
  /** @type {{ notice: Notice, chars: number }[]} */
  #unread = [];
  #unreadChars = 0;
  /** @type {object | undefined} */
  #lastMessage;
  #isFull = false;
  /** @type {(() => void)[]} */
  #readers = [];
  #hasEnded = false;
  /** @type {Error | undefined} */
  #error;

  /**
   * @param {number} id Is the tag on the wire, which also keeps the relay from merging two watches.
   * @param {Subscription} subscription
   * @param {() => void} withdraw
   */
  constructor(id, { publisher, event, filter, tag, firstShot }, withdraw) {
    const members = { publisher, event, filter, tag: id, firstShot: Boolean(firstShot) };
    this.frames = {
      subscribe: JSON.stringify({ type: "subscribe", ...members }),
      unsubscribe: JSON.stringify({ type: "unsubscribe", ...members }),
    };
    this.#stamp = { publisher, event, ...(tag === undefined ? {} : { tag }) };
    this.#withdraw = withdraw;
  }

  /**
   * @param {Frame} frame
   * @param {number} chars Its length.
   * @param {object} message What it came in.
   */
  take({ type, run, seq, data = null }, chars, message) {
    // A reader gets no turn within a message, so a long one must not count against it.
    if (message !== this.#lastMessage) this.#isFull = this.#unreadChars >= MAX_UNREAD_CHARS;
    this.#lastMessage = message;
    const last = this.#position;
    if (type === "event") {
      if (last?.run && last.seq && last.run !== run) this.#noteMissed();
      this.#push({ type, ...this.#stamp, data }, chars);
    } else if (type === "subscribed" && !this.isAcknowledged) {
      this.isAcknowledged = true;
      if (last && (!run || last.run !== run || last.seq !== seq)) this.#noteMissed();
      this.#push({ type }, chars);
    } else {
      return;
    }
    this.#position = { run, seq };
    this.#wake();
  }

  /**
   * What is unread can still be read.
   *
   * @param {Error} [error] Is thrown after that.
   */
  end(error) {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    this.#error = error;
    this.#wake();
  }

  close() {
    this.#withdraw();
    this.end();
    this.#unread = [];
    this.#error = undefined;
  }

  /** @returns {Promise<IteratorResult<Notice>>} */
  async next() {
    while (this.#unread.length === 0 && !this.#hasEnded) {
      await new Promise((resolve) => this.#readers.push(() => resolve(undefined)));
    }
    const first = this.#unread.shift();
    if (!first) {
      const error = this.#error;
      this.#error = undefined;
      if (error) throw error;
      return { done: true, value: undefined };
    }
    this.#unreadChars -= first.chars;
    return { done: false, value: first.notice };
  }

  /** @returns {Promise<IteratorResult<Notice>>} */
  async return() {
    this.close();
    return { done: true, value: undefined };
  }

  [Symbol.asyncIterator]() {
    return this;
  }

  /**
   * @param {Notice} notice
   * @param {number} chars
   */
  #push(notice, chars) {
    if (this.#isFull) return this.#noteMissed();
    this.#unread.push({ notice, chars });
    this.#unreadChars += chars;
  }

  #noteMissed() {
    if (this.#unread.at(-1)?.notice.type === "missed") return;
    this.#unread.push({ notice: { type: "missed" }, chars: 0 });
  }

  #wake() {
    for (const wake of this.#readers.splice(0)) wake();
  }
}

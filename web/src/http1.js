// An HTTP/1.1 server for one connection.

import {
  HeldBody,
  HttpError,
  MAX_BODY_BYTES,
  bodyPieces,
  byteString,
  bytesOf,
  discard,
  nextEvent,
  replyHeaders,
  slices,
  tooLarge,
} from "./exchange.js";

/** @import { Answer, Budget } from "./exchange.js" */

/**
 * @typedef {object} Connection
 * @property {ByteQueue} input
 * @property {(bytes: Uint8Array<ArrayBuffer>) => Promise<void>} write Takes one message, and waits
 *   while the peer is behind.
 * @property {AbortSignal} closed
 */

/** How long a transfer that has begun may stand still. */
export const STALL_MS = 60_000;

const MAX_MESSAGE_BYTES = 16 * 1024;
/** Leaves room in a message for the chunk's framing. */
const MAX_CHUNK_BYTES = MAX_MESSAGE_BYTES - 8;
const MAX_HEAD_BYTES = 64 * 1024;
const MAX_UNREAD_BYTES = 1 << 20;
const LINE_FEED = 10;
const REQUEST_LINE = /^([\w!#$%&'*+.^`|~-]+) (\/[^ ]*) HTTP\/1\.([01])$/;
const HEADER_LINE = /^([\w!#$%&'*+.^`|~-]+):([^\0\r]*)$/;

/** Messages in, lines and runs of bytes out. */
export class ByteQueue {
  /** @type {Uint8Array[]} */
  #messages = [];
  #length = 0;
  #arrivals = new EventTarget();
  #closed;
  #onRead;

  /**
   * @param {AbortSignal} closed
   * @param {(length: number) => void} [onRead]
   */
  constructor(closed, onRead) {
    this.#closed = closed;
    this.#onRead = onRead;
  }

  /**
   * @param {Uint8Array} message
   * @returns {boolean} False if too much is unread.
   */
  push(message) {
    if (this.#length + message.length > MAX_UNREAD_BYTES) return false;
    if (message.length > 0) {
      this.#messages.push(message);
      this.#length += message.length;
      this.#arrivals.dispatchEvent(new Event("message"));
    }
    return true;
  }

  /** @param {number} [deadlineMs] */
  async readable(deadlineMs) {
    if (this.#length === 0) await nextEvent(this.#arrivals, "message", this.#closed, deadlineMs);
  }

  /** @param {number} max At least one byte is returned, and at most this many. */
  async read(max) {
    await this.readable(STALL_MS);
    const [first] = this.#messages;
    if (first.length > max) this.#messages[0] = first.subarray(max);
    else this.#messages.shift();
    const length = Math.min(first.length, max);
    this.#length -= length;
    this.#onRead?.(length);
    return first.subarray(0, max);
  }

  /** @param {number} max The longest line, with its CRLF. */
  async readLine(max) {
    let line = "";
    while (!line.endsWith("\n")) {
      await this.readable(STALL_MS);
      const end = this.#messages[0].indexOf(LINE_FEED) + 1;
      const piece = await this.read(end || Infinity);
      if (line.length + piece.length > max) {
        throw new HttpError(431, "PayloadTooLarge", "the request's head is over 64 KiB");
      }
      line += byteString(piece);
    }
    if (!line.endsWith("\r\n")) throw malformed("line ending");
    return line.slice(0, -2);
  }
}

/**
 * Answers requests one after another. Resolves after the connection's last reply. Rejects when it
 * must be cut, which is how the peer learns that a reply has broken off.
 *
 * @param {Connection} connection
 * @param {{ url: string, answer: Answer, budget: Budget }} host
 */
export async function serveConnection(connection, { url, answer, budget }) {
  for (let isLast = false; !isLast;) {
    await connection.input.readable();
    const body = new HeldBody(budget);
    // The connection's own signal would also abort requests that were answered long ago.
    const exchange = new AbortController();
    const abort = () => exchange.abort(connection.closed.reason);
    connection.closed.addEventListener("abort", abort);
    let isHead = false;
    try {
      let response;
      try {
        const { method, target, headers, isOld } = await readHead(connection.input);
        isHead = method === "HEAD";
        isLast = isOld || listed(headers, "connection").includes("close");
        await readBody(connection, headers, body);
        const { signal } = exchange;
        response = await answer({ method, url: url + target, headers, body: body.bytes, signal });
      } catch (error) {
        if (!(error instanceof HttpError)) throw error;
        // Where the next request starts is no longer known.
        isLast = true;
        response = error.toResponse();
      }
      await writeResponse(connection, response, { isHead, isLast });
    } catch (error) {
      exchange.abort(error);
      throw error;
    } finally {
      connection.closed.removeEventListener("abort", abort);
      body.release();
    }
  }
}

/** @param {ByteQueue} input */
async function readHead(input) {
  const line = await input.readLine(MAX_HEAD_BYTES);
  const [, method, target, minor] = REQUEST_LINE.exec(line) ?? [];
  if (!method) throw malformed("first line");
  const headers = await readFields(input, MAX_HEAD_BYTES - line.length);
  const escaped = target.replace(/[^!-~]/g, (byte) => {
    return `%${byte.charCodeAt(0).toString(16).toUpperCase().padStart(2, "0")}`;
  });
  return { method, target: escaped, headers, isOld: minor === "0" };
}

/**
 * @param {ByteQueue} input
 * @param {number} room
 */
async function readFields(input, room) {
  /** @type {[string, string][]} */
  const fields = [];
  for (let line; (line = await input.readLine(room)); room -= line.length + 2) {
    const [, name, value] = HEADER_LINE.exec(line) ?? [];
    if (!name) throw malformed("header");
    fields.push([name.toLowerCase(), value]);
  }
  return fields;
}

/**
 * @param {Connection} connection
 * @param {[string, string][]} headers
 * @param {HeldBody} body
 */
async function readBody({ input, write }, headers, body) {
  const codings = listed(headers, "transfer-encoding");
  const lengths = listed(headers, "content-length");
  const isChunked = codings.length > 0;
  const isValid = isChunked
    ? codings.join() === "chunked" && lengths.length === 0
    : lengths.length === 0 || /^\d+$/.test(lengths.join());
  if (!isValid) throw malformed("framing");
  const declared = Number(lengths[0] ?? 0);
  if (declared > MAX_BODY_BYTES) throw tooLarge();
  if (listed(headers, "expect").includes("100-continue")) {
    await write(bytesOf("HTTP/1.1 100 Continue\r\n\r\n"));
  }

  /** @param {number} length */
  async function copy(length) {
    while (length > 0) {
      const piece = await input.read(length);
      body.append(piece);
      length -= piece.length;
    }
  }
  if (!isChunked) return copy(declared);
  for (;;) {
    const [, digits] = /^([\da-f]{1,12})(;|$)/i.exec(await input.readLine(MAX_HEAD_BYTES)) ?? [];
    if (!digits) throw malformed("chunk size");
    const length = parseInt(digits, 16);
    if (length === 0) break;
    await copy(length);
    if (await input.readLine(MAX_HEAD_BYTES)) throw malformed("chunk");
  }
  // A Request has no place for trailers.
  await readFields(input, MAX_HEAD_BYTES);
}

/**
 * Always chunked, so that only the last chunk can make a reply complete.
 *
 * @param {Connection} connection
 * @param {Response} response
 * @param {{ isHead: boolean, isLast: boolean }} exchange
 */
async function writeResponse({ write, closed }, response, { isHead, isLast }) {
  const fields = replyHeaders(response, isHead);
  const mayHaveBody = !isHead && response.status !== 204 && response.status !== 304;
  if (mayHaveBody) {
    fields.push(response.body ? ["transfer-encoding", "chunked"] : ["content-length", "0"]);
  }
  if (isLast) fields.push(["connection", "close"]);
  const lines = fields.map(([name, value]) => `${name}: ${value}\r\n`).join("");
  const head = bytesOf(`HTTP/1.1 ${response.status} ${response.statusText}\r\n${lines}\r\n`);
  try {
    for (const piece of slices(head, MAX_MESSAGE_BYTES)) await write(piece);
    if (!mayHaveBody || !response.body) return;
    for await (const bytes of bodyPieces(response, closed)) {
      for (const piece of slices(bytes, MAX_CHUNK_BYTES)) await write(chunk(piece));
    }
    await write(chunk(new Uint8Array()));
  } finally {
    discard(response);
  }
}

/** @param {Uint8Array} data */
function chunk(data) {
  const size = bytesOf(`${data.length.toString(16)}\r\n`);
  const framed = new Uint8Array(size.length + data.length + 2);
  framed.set(size);
  framed.set(data, size.length);
  framed.set(bytesOf("\r\n"), size.length + data.length);
  return framed;
}

/**
 * The comma-separated items of a header, in lower case.
 *
 * @param {[string, string][]} headers
 * @param {string} wanted
 */
function listed(headers, wanted) {
  return headers
    .filter(([name]) => name === wanted)
    .flatMap(([, value]) => value.split(","))
    .map((item) => item.trim().toLowerCase());
}

/** @param {string} part */
function malformed(part) {
  return new HttpError(400, "InvalidRequest", `the request has a malformed ${part}`);
}

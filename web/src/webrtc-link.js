// The webrtc link: one offer over HTTP, then an HTTP/1.1 connection on each data channel.

import { Budget, nextEvent } from "./exchange.js";
import { ByteQueue, STALL_MS, serveConnection } from "./http1.js";
import { RefusedError, post, unexpected } from "./register.js";

/** @import { Answer } from "./exchange.js" */
/** @import { Link, Relay } from "./register.js" */

/** Browsers take up to 30 s more to go from `disconnected` to `failed`. */
const DISCONNECTED_MS = 3000;
/** Twice the requests that a relay sends one host at once, to leave room for idle channels. */
const MAX_CHANNELS = 4096;
const HIGH_WATER_BYTES = 256 * 1024;
const LOW_WATER_BYTES = 64 * 1024;
/** What either side may have outstanding on a channel. Its reader returns credit in quarters. */
const WINDOW_BYTES = 1 << 20;
const LINGER_MS = 5000;

/**
 * @param {object} options
 * @param {Relay} options.relay
 * @param {URLSearchParams} options.query
 * @param {Answer} options.answer
 * @param {number} options.deadlineMs For the link to open.
 * @param {AbortSignal} options.signal Closes the link.
 * @returns {Promise<Link>}
 */
export async function openWebrtcLink({ relay, query, answer, deadlineMs, signal }) {
  if (typeof RTCPeerConnection === "undefined")
    throw new RefusedError("this browser has no WebRTC");
  signal.throwIfAborted();
  const life = new AbortController();
  const ended = life.signal;
  /** @param {string} why */
  const end = (why) => life.abort(new Error(why));
  signal.addEventListener("abort", () => life.abort(signal.reason), { signal: ended });

  // The relay is ICE-lite on a reachable address, so this end needs no STUN and no candidates.
  const peer = new RTCPeerConnection();
  ended.addEventListener("abort", () => peer.close());
  watchConnection(peer, end);
  const control = peer.createDataChannel("control", { protocol: "keyrelay-signals" });
  control.onclosing = control.onclose = () => end("the relay closed the WebRTC link");

  const timer = setTimeout(end, deadlineMs, "WebRTC did not connect; UDP may be blocked");
  try {
    const offer = await peer.createOffer();
    await peer.setLocalDescription(offer);
    const { url, sdp } = await postOffer(relay, query, offer.sdp ?? "", ended);
    acceptChannels(peer, { url, answer, budget: new Budget() }, ended);
    await Promise.all([
      nextEvent(control, "open", ended),
      peer.setRemoteDescription({ type: "answer", sdp }),
    ]);
    return { transport: "webrtc", url, ended };
  } catch (error) {
    life.abort(error);
    throw ended.reason;
  } finally {
    clearTimeout(timer);
  }
}

/**
 * @param {Relay} relay
 * @param {URLSearchParams} query
 * @param {string} offer
 * @param {AbortSignal} ended
 */
async function postOffer(relay, query, offer, ended) {
  const { response, text } = await post(new URL(`/link/webrtc?${query}`, relay.url), {
    headers: { "content-type": "application/sdp" },
    body: offer,
    signal: ended,
  });
  if (response.status === 404) throw new RefusedError("the relay has WebRTC turned off");
  if (response.status !== 201) throw unexpected(response, text);

  const session = response.headers.get("location");
  if (session) {
    // Frees the relay's end at once, even where no UDP gets through or the page is closing.
    const leave = () => {
      const signal = AbortSignal.timeout(LINGER_MS);
      const request = { method: "DELETE", keepalive: true, signal };
      fetch(new URL(session, relay.url), request).catch(() => {});
    };
    ended.addEventListener("abort", leave);
  }
  const [, url] = /<([^>]+)>\s*;\s*rel="?canonical/.exec(response.headers.get("link") ?? "") ?? [];
  if (!url) throw new Error("the relay's answer names no public URL");
  return { url: new URL(url).origin, sdp: text };
}

/**
 * @param {RTCPeerConnection} peer
 * @param {(why: string) => void} end
 */
function watchConnection(peer, end) {
  /** @type {number | undefined} */
  let timer;
  peer.onconnectionstatechange = () => {
    clearTimeout(timer);
    if (peer.connectionState === "disconnected") {
      timer = setTimeout(end, DISCONNECTED_MS, "the relay has gone silent");
    } else if (peer.connectionState === "failed" || peer.connectionState === "closed") {
      end("the WebRTC connection failed");
    }
  };
}

/**
 * @param {RTCPeerConnection} peer
 * @param {Parameters<typeof serveConnection>[1]} host
 * @param {AbortSignal} ended
 */
function acceptChannels(peer, host, ended) {
  let open = 0;
  peer.ondatachannel = async ({ channel }) => {
    if (channel.label !== "xrpc" || open >= MAX_CHANNELS) return channel.close();
    open++;
    await serveChannel(channel, host, ended);
    open--;
  };
}

/**
 * @param {RTCDataChannel} channel
 * @param {Parameters<typeof serveConnection>[1]} host
 * @param {AbortSignal} ended
 */
async function serveChannel(channel, host, ended) {
  const life = new AbortController();
  const closed = life.signal;
  const close = () => life.abort(new DOMException("the channel has closed", "AbortError"));
  // Closing a peer connection fires no events on its channels.
  ended.addEventListener("abort", close, { signal: closed });
  channel.onclosing = channel.onclose = close;

  let credit = WINDOW_BYTES;
  let owed = 0;
  const input = new ByteQueue(closed, (length) => {
    owed += length;
    if (owed < WINDOW_BYTES / 4) return;
    channel.send(`${owed}`);
    owed = 0;
  });
  channel.binaryType = "arraybuffer";
  channel.onmessage = ({ data }) => {
    if (data === "") close();
    else if (typeof data === "string") credit += Number(data) || 0;
    else if (!input.push(new Uint8Array(data))) close();
  };
  channel.bufferedAmountLowThreshold = LOW_WATER_BYTES;
  /** @param {Uint8Array<ArrayBuffer>} bytes */
  async function write(bytes) {
    // The relay closes the channel of a caller that has stopped reading.
    while (credit < bytes.length) await nextEvent(channel, "message", closed);
    credit -= bytes.length;
    if (channel.bufferedAmount > HIGH_WATER_BYTES) {
      await nextEvent(channel, "bufferedamountlow", closed, STALL_MS);
    }
    closed.throwIfAborted();
    channel.send(bytes);
  }

  try {
    await serveConnection({ input, write, closed }, host);
    channel.send("");
    // A relay that is still sending a refused body would take a close for a failure, and lose the
    // reply. So it gets the time to close first.
    channel.onmessage = null;
    await nextEvent(channel, "close", closed, LINGER_MS);
  } catch {
    // Closing is the only report that a channel can carry.
  }
  close();
  channel.close();
}

// The relay's front page: a host that shows the callbacks it gets.

import { listen, loadKey } from "./src/index.js";

/** @import { Status } from "./src/index.js" */

const CALLBACK_PATH =
  /^\/xrpc\/com\.publicdomainrelay\.temp\.market\.(submit(?:Rfp|Bid|Accept|Event))$/;
const MAX_CALLBACKS = 100;
/** A hundred bodies of 2 MiB would freeze the page. */
const MAX_SHOWN_CHARS = 16_384;
const CORS = { "access-control-allow-origin": "*" };
const LINK_NAMES = { webrtc: "WebRTC", json: "WebSocket (json link)" };
const STATE_NAMES = { connecting: "Connecting", reconnecting: "Reconnecting", stopped: "Stopped" };

let received = 0;

/**
 * @param {string} selector
 * @param {ParentNode} [parent]
 */
function find(selector, parent = document) {
  return /** @type {HTMLElement} */ (parent.querySelector(selector));
}

/** @param {Request} request */
async function handle(request) {
  if (request.method === "OPTIONS") {
    const headers = {
      ...CORS,
      "access-control-allow-methods": "POST",
      "access-control-allow-headers": request.headers.get("access-control-request-headers") ?? "",
    };
    return new Response(null, { status: 204, headers });
  }
  const [, name] = CALLBACK_PATH.exec(new URL(request.url).pathname) ?? [];
  if (!name) return refuse(404, "NotFound", "this host takes only the market's four callbacks");
  const caller = request.headers.get("x-relay-caller");
  if (!caller) return refuse(401, "AuthenticationRequired", "the token could not be verified");
  if (request.method !== "POST") return refuse(400, "InvalidRequest", "a callback must be a POST");
  showCallback(name, caller, await request.text());
  return Response.json({ ok: true }, { headers: CORS });
}

/**
 * @param {number} status
 * @param {string} error
 * @param {string} message
 */
function refuse(status, error, message) {
  return Response.json({ error, message }, { status, headers: CORS });
}

/**
 * Anyone can call, so all of it is set as text.
 *
 * @param {string} name
 * @param {string} caller
 * @param {string} body
 */
function showCallback(name, caller, body) {
  const template = /** @type {HTMLTemplateElement} */ (find("#callback"));
  const item = document.importNode(template.content, true);
  const now = new Date();
  find(".name", item).textContent = name;
  find(".caller", item).textContent = caller;
  find("time", item).textContent = now.toLocaleTimeString();
  find("time", item).setAttribute("datetime", now.toISOString());
  find(".body", item).textContent = body.slice(0, MAX_SHOWN_CHARS);
  if (body.length > MAX_SHOWN_CHARS) {
    const rest = (body.length - MAX_SHOWN_CHARS).toLocaleString();
    find(".cut", item).textContent = `${rest} more characters are not shown.`;
    find(".cut", item).hidden = false;
  }

  const list = find("#callbacks");
  list.prepend(item);
  list.children[MAX_CALLBACKS]?.remove();
  received++;
  find("#empty").hidden = true;
  find("#count").textContent =
    received > MAX_CALLBACKS ? `last ${MAX_CALLBACKS} of ${received}` : `${received}`;
}

/** @param {Status} status */
function showStatus(status) {
  const badge = find("#status");
  badge.dataset.state = status.state;
  let notice;
  if (status.state === "online") {
    badge.textContent = `Online over ${LINK_NAMES[status.transport]}`;
    notice = status.fallback && `Not on WebRTC: ${status.fallback.message}.`;
  } else {
    badge.textContent = STATE_NAMES[status.state];
    notice = "error" in status && status.error && `Offline: ${status.error.message}.`;
  }
  find("#notice").textContent = notice || "";
  find("#notice").hidden = !notice;
}

/** @param {HTMLButtonElement} button */
async function copy(button) {
  const source = find(`#${button.dataset.copies}`);
  try {
    await navigator.clipboard.writeText(source.textContent ?? "");
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } catch {
    // Without leave to use the clipboard, the keyboard still works.
    getSelection()?.selectAllChildren(source);
  }
}

// Leaving at once spares callers the wait until the relay finds the link dead.
const leaving = new AbortController();
addEventListener("pagehide", () => leaving.abort());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

try {
  const key = await loadKey();
  const relay = location.origin;
  const { signal } = leaving;
  const { url } = await listen({ relay, key, handler: handle, onStatus: showStatus, signal });
  find("#url").textContent = url;
  find("#command").textContent =
    `keyrelay call ${key.did} submitBid --data '{"hello":"tab"}' --relay ${relay}`;
  for (const button of document.querySelectorAll("button")) {
    button.onclick = () => copy(button);
    button.disabled = false;
  }
} catch (error) {
  if (!leaving.signal.aborted)
    showStatus({ state: "stopped", error: /** @type {Error} */ (error) });
}

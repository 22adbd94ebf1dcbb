// The operator's status page: totals, hosts and a live feed from the admin API.

/** @typedef {Record<string, number>} Counts */

/**
 * @typedef {object} Stats
 * @property {string} version
 * @property {number} uptimeSeconds
 * @property {boolean} draining
 * @property {boolean} degraded
 * @property {Counts} links
 * @property {number} eventChannels
 * @property {number} disabledLabels
 * @property {number} openRequests
 * @property {number} queuedBytes
 * @property {Counts} requests
 * @property {Counts} registrations
 */

/**
 * One link; a DID may have several.
 *
 * @typedef {object} Host
 * @property {string} did
 * @property {string} transport
 * @property {string | null} address
 * @property {boolean} serving
 * @property {number} ageSeconds
 * @property {number} openRequests
 * @property {string | null} node The other node of a cluster that holds the link, and counts its bytes.
 * @property {number | null} bytesIn
 * @property {number | null} bytesOut
 */

/** @typedef {Record<string, string | undefined> & { time: string, kind: string, status?: number, ms?: number }} Entry */
/** @typedef {{ headers: Headers, signal: AbortSignal }} Session */

const POLL_MS = 2000;
const POLL_DEADLINE_MS = 10_000;
const RECONNECT_MS = 1000;
const DRAW_MS = 250;
const MAX_HOSTS = 300;
const MAX_ENTRIES = 200;
const MAX_SHOWN_CHARS = 300;
const HOST_COLUMNS = ["id", "", "id", "number", "number", "number", "number"];
const OUTCOME_COLUMNS = ["", "number", "number"];
const FEED_COLUMNS = ["", "kind", "id", "detail"];

const decimal = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 }).format;
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" }).format;

/** The relay will not answer this page with this token. */
class DeniedError extends Error {}

let unlocked = new AbortController();
/** @type {string[]} The newest lines of the feed. Only those that get drawn are parsed. */
let undrawn = [];
let received = 0;
let isPaused = false;

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Peers write much of what is shown, so all of it is set as text. Text that has not changed is left
 * alone, so that it stays selected and is not announced again.
 *
 * @param {Element} element
 * @param {string} text
 */
function setText(element, text) {
  const shown = text.length > MAX_SHOWN_CHARS ? `${text.slice(0, MAX_SHOWN_CHARS)}…` : text;
  if (element.textContent !== shown) element.textContent = shown;
}

/**
 * @param {HTMLTableRowElement} row
 * @param {string[]} columns The class of each cell.
 * @param {string[]} texts
 */
function fillRow(row, columns, texts) {
  columns.forEach((className, index) => {
    setText(row.cells[index] ?? Object.assign(row.insertCell(), { className }), texts[index]);
  });
}

/**
 * @param {string} id
 * @param {string[]} columns
 * @param {string[][]} rows
 */
function fillTable(id, columns, rows) {
  const body = /** @type {HTMLTableSectionElement} */ (byId(id));
  rows.forEach((texts, index) => fillRow(body.rows[index] ?? body.insertRow(), columns, texts));
  while (body.rows.length > rows.length) body.deleteRow(-1);
}

/** @param {number} count */
function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return `${decimal(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
function duration(seconds) {
  const [minutes, hours, days] = [60, 3600, 86_400].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min` : `${seconds} s`;
}

/** @param {Counts} counts */
function sum(counts) {
  return Object.values(counts).reduce((total, count) => total + count, 0);
}

/**
 * @param {string} state
 * @param {string} name
 * @param {string} [notice]
 */
function showStatus(state, name, notice = "") {
  byId("status").dataset.state = state;
  setText(byId("status"), name);
  setText(byId("notice"), notice);
  byId("notice").hidden = !notice;
}

/**
 * @param {Stats} stats
 * @param {Stats | undefined} before
 * @param {number} seconds Between the two.
 */
function showStats(stats, before, seconds) {
  /** @type {(now: number, then?: number) => string} */
  const rate = (now, then = 0) => (before && now >= then ? decimal((now - then) / seconds) : "–");
  for (const id of /** @type {const} */ (["requests", "registrations"])) {
    const [now, then] = [stats[id], before?.[id] ?? {}];
    const rows = Object.entries(now).map(([name, count]) => [
      name,
      decimal(count),
      rate(count, then[name]),
    ]);
    fillTable(id, OUTCOME_COLUMNS, [
      ["All", decimal(sum(now)), rate(sum(now), sum(then))],
      ...rows,
    ]);
  }

  setText(byId("about"), `Version ${stats.version}, up for ${duration(stats.uptimeSeconds)}`);
  const totals = [
    ...Object.entries(stats.links).map(([name, count]) => [`${name} links`, decimal(count)]),
    ["Event channels", decimal(stats.eventChannels)],
    ["Requests/s", rate(sum(stats.requests), sum(before?.requests ?? {}))],
    ["Open requests", decimal(stats.openRequests)],
    ["Queued", bytes(stats.queuedBytes)],
    ["Disabled labels", decimal(stats.disabledLabels)],
  ];
  const list = byId("totals");
  totals.forEach(([name, value], index) => {
    const tile = list.children[index] ?? list.appendChild(document.createElement("div"));
    if (!tile.firstChild) tile.append(document.createElement("dt"), document.createElement("dd"));
    setText(tile.children[0], name);
    setText(tile.children[1], value);
  });
}

/** @param {Host[]} hosts */
function showHosts(hosts) {
  const rows = hosts
    .slice(0, MAX_HOSTS)
    .map((host) => [
      host.did,
      host.transport + (host.node ? ` at ${host.node}` : "") + (host.serving ? "" : " (standby)"),
      host.address ?? "",
      duration(host.ageSeconds),
      decimal(host.openRequests),
      ...[host.bytesIn, host.bytesOut].map((count) => (count === null ? "" : bytes(count))),
    ]);
  fillTable("hosts", HOST_COLUMNS, rows);
  const more = hosts.length - rows.length;
  const note = more ? `${decimal(more)} more not shown.` : "";
  setText(byId("hosts-note"), hosts.length ? note : "No host is connected.");
}

/** @param {Entry} entry */
function describe({ did, label, address, transport, reason, request, status, error, message, ms }) {
  const details = [
    transport && `over ${transport}`,
    did && address && `from ${address}`,
    reason,
    request,
    status,
    error && `${error}: ${message}`,
    ms !== undefined && `${decimal(ms)} ms`,
  ];
  return [did ?? label ?? address ?? "", details.filter(Boolean).join(" · ")];
}

function drawFeed() {
  if (isPaused || document.hidden || undrawn.length === 0) return;
  const body = /** @type {HTMLTableSectionElement} */ (byId("feed"));
  for (const line of undrawn.splice(0)) {
    /** @type {{ type: string, data: Entry }} */
    const { type, data } = JSON.parse(line);
    if (type !== "event") continue;
    const row = body.insertRow(0);
    row.dataset.kind = data.kind;
    fillRow(row, FEED_COLUMNS, [clock(new Date(data.time)), data.kind, ...describe(data)]);
  }
  while (body.rows.length > MAX_ENTRIES) body.deleteRow(-1);
  setText(
    byId("count"),
    `${received > MAX_ENTRIES ? `last ${MAX_ENTRIES} of ` : ""}${decimal(received)}`,
  );
}

/**
 * @param {string} name
 * @param {Session} session
 */
async function get(name, session) {
  const response = await fetch(`/api/${name}`, {
    ...session,
    cache: "no-store",
    redirect: "error",
  }).catch((cause) => {
    throw new Error("cannot reach the relay", { cause });
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => {}))?.message;
  // A proxy before a relay that is down may answer with any status.
  if (typeof message !== "string") throw new Error(`the relay answered ${response.status}`);
  throw [400, 401, 403, 404].includes(response.status)
    ? new DeniedError(message)
    : new Error(message);
}

/**
 * Runs a step again and again, until the page is locked.
 *
 * @param {AbortSignal} signal
 * @param {number} pauseMs
 * @param {() => Promise<void>} step
 * @param {(error: Error) => void} onError
 */
async function repeat(signal, pauseMs, step, onError) {
  while (!signal.aborted) {
    await step().catch((error) => {
      if (signal.aborted) return;
      if (error instanceof DeniedError) lock(`The relay refused: ${error.message}.`);
      else onError(error);
    });
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
}

/** @param {Session} session */
function poll({ headers, signal }) {
  /** @type {Stats | undefined} */
  let before;
  let beforeMs = 0;
  async function step() {
    if (document.hidden && before) return;
    const session = {
      headers,
      signal: AbortSignal.any([signal, AbortSignal.timeout(POLL_DEADLINE_MS)]),
    };
    /** @type {Stats} */
    const stats = await (await get("stats", session)).json();
    const nowMs = performance.now();
    const hosts = await (await get("hosts", session)).json();
    signal.throwIfAborted();
    // A relay that has restarted counts from zero again.
    if (before && stats.uptimeSeconds < before.uptimeSeconds) before = undefined;
    showStats(stats, before, (nowMs - beforeMs) / 1000);
    showHosts(hosts);
    [before, beforeMs] = [stats, nowMs];
    if (stats.draining) showStatus("draining", "Draining");
    else if (stats.degraded) showStatus("draining", "Degraded: NATS cannot be reached");
    else showStatus("online", "Online");
    byId("unlock").hidden = true;
    byId("board").hidden = false;
  }
  return repeat(signal, POLL_MS, step, ({ message }) => {
    before = undefined;
    showStatus("stopped", "Offline", `Not up to date: ${message}. Trying again.`);
  });
}

/** @param {Session} session */
function tail(session) {
  let liveNote = "Live.";
  let hasBeenLive = false;
  async function step() {
    const body = /** @type {ReadableStream<BufferSource>} */ ((await get("tail", session)).body);
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    setText(byId("feed-note"), liveNote);
    hasBeenLive = true;
    let rest = "";
    let isFirst = true;
    for (let read; !(read = await reader.read()).done;) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop() ?? "";
      const entries = lines.filter(Boolean);
      // The first line only says that the feed has begun.
      if (isFirst && entries.shift()) isFirst = false;
      received += entries.length;
      undrawn = undrawn.concat(entries).slice(-MAX_ENTRIES);
    }
    throw new Error("the relay ended it");
  }
  return repeat(session.signal, RECONNECT_MS, step, ({ message }) => {
    if (hasBeenLive)
      liveNote = `Live again. Entries from the break at ${clock(new Date())} are missing.`;
    hasBeenLive = false;
    setText(byId("feed-note"), `The feed broke off: ${message}. Reconnecting.`);
  });
}

/** @param {boolean} value */
function setPaused(value) {
  isPaused = value;
  setText(byId("pause"), isPaused ? "Resume" : "Pause");
}

/**
 * Forgets the token and all that it has shown.
 *
 * @param {string} [notice]
 */
function lock(notice) {
  unlocked.abort();
  [undrawn, received] = [[], 0];
  setPaused(false);
  const filled = "#about, #totals, #count, #feed-note, #hosts-note, tbody";
  for (const element of document.querySelectorAll(filled)) element.replaceChildren();
  showStatus("locked", "Locked", notice);
  byId("board").hidden = true;
  byId("unlock").hidden = false;
  byId("token").focus();
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  const field = /** @type {HTMLInputElement} */ (byId("token"));
  const token = field.value.trim();
  field.value = "";
  if (!/^[ -~]+$/.test(token)) return lock("A token has only printable ASCII characters.");
  lock();
  unlocked = new AbortController();
  const session = {
    headers: new Headers({ authorization: `Bearer ${token}` }),
    signal: unlocked.signal,
  };
  showStatus("connecting", "Connecting");
  poll(session);
  tail(session);
};
byId("lock").onclick = () => lock();
byId("pause").onclick = () => setPaused(!isPaused);
setInterval(drawFeed, DRAW_MS);

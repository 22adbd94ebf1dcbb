// A P-256 did:key whose secret never leaves WebCrypto.

/**
 * @typedef {object} Key
 * @property {string} did The public key as a did:key.
 * @property {(nonce: Uint8Array<ArrayBuffer>) => Promise<Uint8Array>} signNonce Proves the key to
 *   a relay. Rejects unless the nonce is exactly 64 bytes.
 * @property {(audience: string, method: string) => Promise<string>} token Makes a service-auth
 *   token with this `aud` and `lxm`, good for five minutes.
 */

export const NONCE_BYTES = 64;

const TOKEN_SECONDS = 300;
const DATABASE = "keyrelay";
const STORE = "keys";
const STORAGE_DEADLINE_MS = 10_000;
const P256_ORDER = 0xffffffff00000000ffffffffffffffffbce6faada7179e84f3b9cac2fc632551n;
const P256_MULTICODEC = [0x80, 0x24];
const BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";

/**
 * Loads this origin's key from IndexedDB, making it on first use.
 *
 * @param {string} [name] Tells apart several keys of one origin.
 * @returns {Promise<Key>}
 */
export async function loadKey(name = "default") {
  // A transaction cannot wait for WebCrypto, so the candidate is made first.
  return keyFrom(await keepFirst(name, await generatePair()));
}

/**
 * Makes a key that is stored nowhere, so its URL ends with the page.
 *
 * @returns {Promise<Key>}
 */
export async function temporaryKey() {
  return keyFrom(await generatePair());
}

/**
 * Standard base64, with padding.
 *
 * @param {Uint8Array} bytes
 */
export function base64(bytes) {
  return btoa(String.fromCharCode(...bytes));
}

function generatePair() {
  if (!globalThis.crypto?.subtle) {
    throw new Error("WebCrypto is missing: open this page over HTTPS or on localhost");
  }
  return crypto.subtle.generateKey({ name: "ECDSA", namedCurve: "P-256" }, false, ["sign"]);
}

/**
 * Reads and writes in one transaction, so that tabs which race all get the same pair.
 *
 * @param {string} name
 * @param {CryptoKeyPair} candidate
 * @returns {Promise<CryptoKeyPair>}
 */
function keepFirst(name, candidate) {
  return new Promise((resolve, reject) => {
    /** @param {string | undefined} why */
    const fail = (why) => reject(new Error(`cannot keep the key in IndexedDB: ${why}`));
    setTimeout(fail, STORAGE_DEADLINE_MS, "it does not answer");
    const opening = indexedDB.open(DATABASE, 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onerror = () => fail(opening.error?.message);
    opening.onsuccess = () => {
      const transaction = opening.result.transaction(STORE, "readwrite", { durability: "strict" });
      const store = transaction.objectStore(STORE);
      const stored = store.get(name);
      stored.onsuccess = () => stored.result ?? store.add(candidate, name);
      transaction.oncomplete = () => resolve(stored.result ?? candidate);
      transaction.onabort = () => fail(transaction.error?.message);
      // Takes effect once the transaction has ended.
      opening.result.close();
    };
  });
}

/**
 * @param {CryptoKeyPair} pair
 * @returns {Promise<Key>}
 */
async function keyFrom({ publicKey, privateKey }) {
  const point = new Uint8Array(await crypto.subtle.exportKey("raw", publicKey));
  const compressed = [2 + (point[64] & 1), ...point.subarray(1, 33)];
  const did = `did:key:z${base58([...P256_MULTICODEC, ...compressed])}`;
  return {
    did,
    async signNonce(nonce) {
      // At any other length, a relay could have a token or a record signed as its "nonce".
      if (nonce.byteLength !== NONCE_BYTES) {
        throw new RangeError(`a nonce is ${NONCE_BYTES} bytes, not ${nonce.byteLength}`);
      }
      return sign(privateKey, nonce);
    },
    async token(aud, lxm) {
      const iat = Math.floor(Date.now() / 1000);
      const jti = base64url(crypto.getRandomValues(new Uint8Array(16)));
      const claims = { iss: did, aud, lxm, iat, exp: iat + TOKEN_SECONDS, jti };
      const encoder = new TextEncoder();
      const signed = [{ typ: "JWT", alg: "ES256" }, claims]
        .map((part) => base64url(encoder.encode(JSON.stringify(part))))
        .join(".");
      return `${signed}.${base64url(await sign(privateKey, encoder.encode(signed)))}`;
    },
  };
}

/**
 * WebCrypto gives either of a signature's two forms, and AT Protocol takes only the low-S one.
 *
 * @param {CryptoKey} privateKey
 * @param {Uint8Array<ArrayBuffer>} message
 */
async function sign(privateKey, message) {
  const algorithm = { name: "ECDSA", hash: "SHA-256" };
  const signature = new Uint8Array(await crypto.subtle.sign(algorithm, privateKey, message));
  const s = toInteger([...signature.subarray(32)]);
  let low = s > P256_ORDER / 2n ? P256_ORDER - s : s;
  for (let index = 63; index >= 32; index--, low >>= 8n) signature[index] = Number(low & 0xffn);
  return signature;
}

/** @param {number[]} bytes Most significant first. */
function toInteger(bytes) {
  return bytes.reduce((sum, byte) => (sum << 8n) | BigInt(byte), 0n);
}

/** @param {number[]} bytes Must not start with a zero. */
function base58(bytes) {
  let text = "";
  for (let rest = toInteger(bytes); rest > 0n; rest /= 58n)
    text = BASE58[Number(rest % 58n)] + text;
  return text;
}

/** @param {Uint8Array} bytes */
function base64url(bytes) {
  return base64(bytes).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

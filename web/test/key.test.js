import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";

import { temporaryKey } from "../src/key.js";

const HALF_ORDER = 0x7fffffff800000007fffffffffffffffde737d56d38bcf4279dce5617e3192a8n;

test("signatures are low-S", async () => {
  const key = await temporaryKey();
  assert.match(key.did, /^did:key:zDn[1-9A-Za-z]{46}$/);
  for (let round = 0; round < 64; round++) {
    const signature = Buffer.from(await key.signNonce(randomBytes(64)));
    assert.ok(BigInt(`0x${signature.toString("hex", 32)}`) <= HALF_ORDER);
  }
});

test("a nonce of another length is not signed", async () => {
  const key = await temporaryKey();
  for (const length of [0, 36, 63, 65]) {
    await assert.rejects(key.signNonce(randomBytes(length)), RangeError);
  }
});

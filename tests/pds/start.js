// Runs Bluesky's PDS on a free loopback port, and prints its URL.
// Usage: node start.js PLC_URL DATA_FOLDER

import { randomBytes } from "node:crypto";
import dns from "node:dns";
import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { argv } from "node:process";

import { PDS, envToCfg, envToSecrets } from "@atproto/pds";

const [didPlcUrl, dataDirectory] = argv.slice(2);

// Hosts have names under .localhost, which Node leaves to the system. No other name may resolve.
const { lookup } = dns;
dns.lookup = (name, ...rest) =>
  /(^|\.)localhost$|^127\.0\.0\.1$/.test(name)
    ? lookup("127.0.0.1", ...rest)
    : rest.at(-1)(new Error(`${name} is not on this machine`));

// The PDS's own start() needs its port in advance, and listens on every interface.
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");

// With no app view, moderation service, crawler or mail server, the directory is its only peer.
const secret = () => randomBytes(32).toString("hex");
const settings = {
  hostname: "localhost",
  port: server.address().port,
  devMode: true,
  didPlcUrl,
  dataDirectory,
  blobstoreDiskLocation: join(dataDirectory, "blobs"),
  serviceHandleDomains: [".test"],
  inviteRequired: false,
  jwtSecret: secret(),
  adminPassword: secret(),
  plcRotationKeyK256PrivateKeyHex: secret(),
};
const pds = await PDS.create(envToCfg(settings), envToSecrets(settings));
await pds.ctx.sequencer.start();
server.on("request", pds.app);
console.log(pds.ctx.cfg.service.publicUrl);

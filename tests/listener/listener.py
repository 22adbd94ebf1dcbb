"""A market listener on aiortc and the age command, which shares no code with the relay.

Usage: listener.py PDS_URL DID ACCESS_TOKEN RELAY_DID offers RELAY_URL [FAULT]
       listener.py PDS_URL DID ACCESS_TOKEN RELAY_DID answers [FAULT]
"""

import asyncio
import hashlib
import json
import re
import secrets
import subprocess
import sys
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from datetime import UTC, datetime

import aioice.ice
from aiortc import RTCCertificate, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

INGRESS = "com.publicdomainrelay.temp.ingress.webRTC"
SOCIALWEB = "computer.socialweb.ingress."
PDS, DID, TOKEN, RELAY_DID, ROLE, *REST = sys.argv[1:]

aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]
# One certificate for all connections, since the listen record names it.
CERTIFICATE = RTCCertificate.generateCertificate()
RTCCertificate.generateCertificate = lambda: CERTIFICATE


def fetch(url, token, body=None):
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json"} if token else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20))
    except urllib.error.HTTPError as error:
        return json.load(error)


def query(method, token=None, **params):
    return fetch(f"{PDS}/xrpc/com.atproto.{method}?{urllib.parse.urlencode(params)}", token)


def put(collection, rkey, **members):
    record = {"$type": collection, "createdAt": datetime.now(UTC).isoformat(), **members}
    body = {"repo": DID, "collection": collection, "rkey": rkey, "record": record}
    written = fetch(f"{PDS}/xrpc/com.atproto.repo.putRecord", TOKEN, body)
    return {"uri": written["uri"], "cid": written["cid"]}


def run(*command, text=""):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def new_peer(keeps_channels):
    """Answers each request with its channel's label, its stamp and the length of its body."""
    peer = RTCPeerConnection(RTCConfiguration(iceServers=[]))

    @peer.on("datachannel")
    def serve(channel):
        received = bytearray()

        @channel.on("message")
        def read(message):
            assert isinstance(message, bytes) and len(message) <= 16384
            received.extend(message)
            head, ended, body = bytes(received).partition(b"\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n")[1:]) if ended else {}
            if not ended or len(body) < int(headers.get("content-length", 0)):
                return
            received.clear()
            reply = json.dumps({"channel": channel.label, "caller": headers.get("x-relay-caller"), "len": len(body)})
            if keeps_channels:
                framing = f"transfer-encoding: chunked\r\n\r\n{len(reply):x}\r\n{reply}\r\n0\r\n\r\n"
            else:
                framing = f"content-length: {len(reply)}\r\n\r\n{reply}"
            channel.send(f"HTTP/1.1 200 OK\r\n{framing}".encode())
            if not keeps_channels:
                asyncio.get_running_loop().call_later(0.01, channel.close)

    return peer


async def offer(relay_url, fault=None):
    peer = new_peer(keeps_channels=False)
    peer.createDataChannel("control")
    await peer.setLocalDescription(await peer.createOffer())
    common = {"kind": "webrtc", "id": hashlib.sha256(f"socialweb.computer/ingress/{DID}".encode()).hexdigest()[:32]}
    listen = put(INGRESS, "webrtc", mode="listen", **common)
    members = {"mode": "offer", "peer": RELAY_DID, "session": secrets.token_hex(16), "descriptor": listen, **common}
    members |= {"peer": {"peer": DID}, "id": {"id": "0" * 32}}.get(fault, {})
    offered = put(INGRESS, "3mabcdefghijk", sdp=peer.localDescription.sdp, **members)
    if fault == "changed":
        put(INGRESS, "3mabcdefghijk", sdp="v=0", **members)
    if fault == "repo":
        offered["uri"] = offered["uri"].replace(DID, RELAY_DID)
    token = query("server.getServiceAuth", TOKEN, aud="did:web:localhost", lxm=INGRESS)["token"]
    reply = fetch(f"{relay_url}/link/webrtc/records", token, {"ingress": [listen, offered]})
    print(json.dumps(reply), flush=True)
    if "ingress" in reply and fault != "abandon":
        repo, collection, rkey = reply["ingress"][0]["uri"].split("/")[2:]
        answer = query("repo.getRecord", repo=repo, collection=collection, rkey=rkey)["value"]
        assert repo == RELAY_DID and answer["mode"] == "answer" and answer["peer"] == DID
        assert all(answer[name] == members[name] for name in ("id", "session"))
        await peer.setRemoteDescription(RTCSessionDescription(answer["sdp"], "answer"))
        await asyncio.sleep(120)


async def answer_offers(fault=None):
    key_file = tempfile.NamedTemporaryFile("w", buffering=1)  # noqa: SIM115 (in use until the process ends)
    key_file.write(run("age-keygen"))
    key = run("age-keygen", "-y", key_file.name).strip()
    fingerprint = next(it.value for it in CERTIFICATE.getFingerprints() if it.algorithm == "sha-256")
    stated = fingerprint[::-1] if fault == "fingerprint" else fingerprint.lower()
    put(SOCIALWEB + "listen", "market", key=key, fingerprint=f"sha-256 {stated}")
    print("listening", flush=True)
    peers = {}
    # Polling stands in for the stream on which a bidder sees offers.
    for _ in range(2400):
        await asyncio.sleep(0.05)
        for record in query("repo.listRecords", repo=RELAY_DID, collection=SOCIALWEB + "offer")["records"]:
            listener, tid = record["uri"].split("/")[-1].split(".", 1)
            if listener != DID or tid in peers or fault == "silent":
                continue
            sealed = json.loads(run("age", "-d", "-i", key_file.name, text=record["value"]["ciphertext"]))
            peer = peers[tid] = new_peer(keeps_channels=True)
            await peer.setRemoteDescription(RTCSessionDescription(sealed["sdp"], "offer"))
            await peer.setLocalDescription(await peer.createAnswer())
            sdp = re.sub(r"a=fingerprint:sha-(384|512).*\n", "", peer.localDescription.sdp)
            recipient = key if fault == "recipient" else sealed["replyTo"]
            ciphertext = run("age", "-a", "-r", recipient, text=json.dumps({"sdp": sdp}))
            put(SOCIALWEB + "answer", f"{RELAY_DID}.{tid}", ciphertext=ciphertext)


asyncio.run({"offers": offer, "answers": answer_offers}[ROLE](*REST))

//! The keys at which the market writes its records, so that they can be found without a search.

use std::fmt::Display;

use aws_lc_rs::digest::{Digest, SHA256, digest};

use crate::identity::{AtUri, Did, DidKey, StrongRef};

/// A subject's one mirror record.
pub const MIRROR: &str = "association";
const TID_DIGITS: &[u8; 32] = b"234567abcdefghijklmnopqrstuvwxyz";

fn hash(text: &str) -> Digest {
    digest(&SHA256, text.as_bytes())
}

fn hex_hash(text: &str, bytes: usize) -> String {
    hex::encode(&hash(text).as_ref()[..bytes])
}

/// A number in the base 32 of timestamp keys, which sorts as the number does.
pub(crate) fn tid(number: u64) -> String {
    (0..13).rev().map(|place| char::from(TID_DIGITS[(number >> (5 * place)) as usize % 32])).collect()
}

/// A repo's binding of a signing key.
pub fn signer_binding(repo: &Did, key: &DidKey) -> String {
    let mut text = multibase::Base::Base58Btc.encode(&hash(&format!("{repo}:{key}")).as_ref()[..24]);
    text.truncate(32);
    text
}

/// A user's claim on an ssh key, given as its algorithm, a space and its base64.
pub fn ssh_key(user: &Did, key: &str) -> String {
    let hash = hash(&format!("sshtransport/badge-blue-key/v1\0{user}\0{key}"));
    tid(u64::from_be_bytes(std::array::from_fn(|index| hash.as_ref()[index])))
}

/// An operator's claim on a subject, or its standing association.
pub fn claim(role: impl Display, subject: &Did) -> String {
    format!("{role}-{}", subject.as_str().replace(':', "-"))
}

/// An association for one contract, with the subject as `other_party`; or a request for it, with the authority.
pub fn contract_scoped(role: impl Display, other_party: &Did, accept: &AtUri) -> String {
    format!("{role}-{}-{}", hex_hash(other_party.as_str(), 16), accept.rkey())
}

/// A bid for an RFP.
pub fn bid(bidder: &Did, rfp: &StrongRef) -> String {
    format!("bid-{}", hex_hash(&format!("{bidder}\0{}#{}", rfp.uri, rfp.cid), 10))
}

/// The bidder's receipt for an accept.
pub fn receipt(accept: &StrongRef) -> String {
    format!("receipt-{}", hex_hash(&format!("{}\n{}", accept.uri, accept.cid.trim()), 16))
}

/// The requester's release of a contract.
pub fn release(receipt_uri: &str) -> String {
    let digit = |byte: &u8| char::from(TID_DIGITS[usize::from(byte % 32)]);
    hash(&format!("delete\0{receipt_uri}")).as_ref()[..13].iter().map(digit).collect()
}

/// The bidder's termination of a contract.
pub fn termination(receipt_uri: &str) -> String {
    format!("termination-payload-{}", hex_hash(&format!("terminated:{receipt_uri}"), 16))
}

/// The event that announces that termination.
pub fn termination_event(receipt_uri: &str) -> String {
    format!("termination-event-{}", hex_hash(&format!("event:terminated:{receipt_uri}"), 16))
}

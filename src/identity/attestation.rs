//! `network.attested`: signatures inside a record, and proofs of it in another repo.
//!
//! A good signature shows only that some key signed. [`Trust::signer`](crate::trust::Trust::signer) also asks whether
//! the record's repo vouches for that key.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
pub use ipld_core::cid::Cid;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::cbor::{NotEncodable, Plain, cid_of};
use super::{BASE64, BASE64_URL, Did, DidKey, HighS, SecretKey};

/// Each entry costs a hash of the whole record and a signature check.
pub const MAX_SIGNATURES: usize = 16;

/// Why a record, or one entry of its `signatures`, is not attested.
#[derive(Debug, Clone, PartialEq, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Fault {
    /// There is nothing to verify.
    #[error("the record has no inline signature")]
    NoInlineEntry,
    /// The record or the entry has no `$type`.
    #[error("the record and each signature need a $type")]
    MissingType,
    /// It holds something that the market's programs would hash differently.
    #[error("the record cannot be hashed: {0}")]
    Malformed(#[from] NotEncodable),
    /// `signatures` is not a list, or is too long.
    #[error("signatures must be a list of at most 16")]
    BadList,
    /// The content, or the repo, is not the one that was attested.
    #[error("the record was changed after it was signed, or was signed for another repo")]
    CidMismatch,
    /// The entry's key is unusable.
    #[error("the signature's key is not a secp256k1 or P-256 did:key")]
    BadKey,
    /// The signature is not that key's, or is high-S.
    #[error("the signature does not verify")]
    BadSignature,
}

/// An inline signature that verifies.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Signature {
    /// Who signed.
    pub key: DidKey,
    /// The attestation CID that was signed.
    pub cid: Cid,
}

/// An object with some members left out and one put in, without copying it.
struct Edited<'a, T> {
    object: &'a Value,
    without: &'a [&'a str],
    with: (&'a str, T),
}

impl<T: Serialize> Serialize for Edited<'_, T> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let mut map = output.serialize_map(None)?;
        for (name, value) in self.object.as_object().into_iter().flatten() {
            if name != self.with.0 && !self.without.contains(&name.as_str()) {
                map.serialize_entry(name, &Plain(value))?;
            }
        }
        map.serialize_entry(self.with.0, &self.with.1)?;
        map.end()
    }
}

fn cid_with(record: &Value, repo: &Did, metadata: &Value, without: &[&str]) -> Result<Cid, Fault> {
    if [record, metadata].iter().any(|object| object["$type"].as_str().is_none_or(str::is_empty)) {
        return Err(Fault::MissingType);
    }
    let metadata = Edited { object: metadata, without, with: ("repository", repo.as_str()) };
    Ok(cid_of(&Edited { object: record, without: &["signatures"], with: ("$sig", metadata) })?)
}

/// The attestation CID of `record` in `repo`, with a signature entry as its metadata.
pub fn attestation_cid(record: &Value, repo: &Did, entry: &Value) -> Result<Cid, Fault> {
    cid_with(record, repo, entry, &["cid", "signature"])
}

/// The entries of a record's `signatures`.
pub fn entries(record: &Value) -> Result<&[Value], Fault> {
    match &record["signatures"] {
        Value::Null => Ok(&[]),
        Value::Array(entries) if entries.len() <= MAX_SIGNATURES => Ok(entries),
        _ => Err(Fault::BadList),
    }
}

/// Appends `key`'s signature to a record that is to live in `repo`.
pub fn sign(record: &mut Value, repo: &Did, key: &SecretKey, issuer: Option<&Did>) -> Result<(), Fault> {
    let mut entry = json!({"$type": "network.attested.signature", "key": key.did_key().as_str()});
    if let Some(issuer) = issuer {
        entry["issuer"] = issuer.as_str().into();
    }
    let cid = attestation_cid(record, repo, &entry)?;
    entry["cid"] = cid.to_string().into();
    entry["signature"] = json!({"$bytes": BASE64_STANDARD_NO_PAD.encode(key.sign(&cid.to_bytes()))});
    let earlier = Some(entries(record)?).filter(|entries| entries.len() < MAX_SIGNATURES).ok_or(Fault::BadList)?;
    record["signatures"] = [earlier, &[entry]].concat().into();
    Ok(())
}

/// Checks one entry of a record that lives in `repo`.
pub fn verify_entry(record: &Value, repo: &Did, entry: &Value) -> Result<Signature, Fault> {
    let (Some(key), Some(signature), None) = (entry["key"].as_str(), entry.get("signature"), entry.get("uri")) else {
        return Err(Fault::NoInlineEntry);
    };
    let cid = attestation_cid(record, repo, entry)?;
    if entry.get("cid").is_some_and(|declared| declared != "" && *declared != cid.to_string()) {
        return Err(Fault::CidMismatch);
    }
    let key: DidKey = key.parse().map_err(|_| Fault::BadKey)?;
    let signature = signature.get("$bytes").unwrap_or(signature).as_str().unwrap_or_default();
    let signature = BASE64.decode(signature).or_else(|_| BASE64_URL.decode(signature)).unwrap_or_default();
    if key.verifies(&cid.to_bytes(), &signature, HighS::Refuse) {
        Ok(Signature { key, cid })
    } else {
        Err(Fault::BadSignature)
    }
}

/// The inline signatures that verify, of which there is at least one; or else the first entry's fault.
pub fn verify(record: &Value, repo: &Did) -> Result<Vec<Signature>, Fault> {
    let (mut good, mut fault) = (Vec::new(), Fault::NoInlineEntry);
    for entry in entries(record)? {
        match verify_entry(record, repo, entry) {
            Ok(signature) => good.push(signature),
            Err(found) if fault == Fault::NoInlineEntry => fault = found,
            Err(_) => {}
        }
    }
    if good.is_empty() { Err(fault) } else { Ok(good) }
}

/// The `cid` that makes `proof`, a proof record or a receipt, attest `subject` in `subject_repo`. Set it, then
/// [`sign`] the proof for its own repo.
pub fn proof_cid(proof: &Value, subject: &Value, subject_repo: &Did) -> Result<Cid, Fault> {
    cid_with(subject, subject_repo, proof, &["cid", "signature", "signatures"])
}

/// Whether `proof` attests `subject`. Who made the proof is a matter of its own signature and repo.
pub fn verify_proof(proof: &Value, subject: &Value, subject_repo: &Did) -> Result<(), Fault> {
    if proof["cid"] == proof_cid(proof, subject, subject_repo)?.to_string() { Ok(()) } else { Err(Fault::CidMismatch) }
}

//! Writing the records that each party owes. Each goes in the writer's own repo, at a key that readers can compute.

use std::fmt::Write;
use std::str::FromStr;
use std::time::SystemTime;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use serde_json::{Value, json};

use super::collection::{ACCEPT, ASSOCIATION, ASSOCIATION_REQUEST, KEYS};
use super::{Role, rkey};
use crate::account::{Account, AccountError};
use crate::atproto::{FetchError, Record, Repos};
use crate::identity::{AtUri, BASE64, Did, DidKey, StrongRef};

const MAX_NONCE_LEN: usize = 128;
const MAX_NAME_LEN: usize = 128;

/// The OAuth scopes that writing and deleting every [`Statement`] takes.
pub fn scopes() -> Vec<String> {
    let scope = |collection| format!("repo:{collection}?action=create&action=update&action=delete");
    [KEYS, ASSOCIATION, ASSOCIATION_REQUEST].map(scope).into()
}

/// Something that a repo can say.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Statement {
    /// This key signs for the repo.
    SignerBinding(DidKey, Role),
    /// The repo operates this subject, until it says otherwise.
    Claim(Did, Role),
    /// The repo operates this subject, within a scope.
    Association(Did, Role, Scope),
    /// This operator operates the repo; with a proof, by the present version of that record alone.
    Mirror(Did, Role, Option<AtUri>),
    /// The repo asks to be a guest for a contract, and shows the nonce that the contract's owner gave it.
    Request(AtUri, Role, String),
    /// This key may sign in as the repo over ssh.
    SshKey(SshKey),
}

/// How long an association lasts. With neither part, it stands until it is deleted.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    /// One of the writer's own `market.accept` records. It needs `expires_at`.
    pub contract: Option<AtUri>,
    /// When it ends.
    pub expires_at: Option<SystemTime>,
}

/// An OpenSSH public key.
#[derive(Debug, Clone)]
pub struct SshKey {
    /// The algorithm, a space, and the base64.
    id: String,
    comment: String,
}

impl FromStr for SshKey {
    type Err = WriteError;

    fn from_str(line: &str) -> Result<Self, WriteError> {
        let mut words = line.split_whitespace();
        let (algorithm, key) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        // RFC 4253 section 6.6: the key starts with its algorithm's name.
        let start = [&(algorithm.len() as u32).to_be_bytes(), algorithm.as_bytes()].concat();
        let is_key = BASE64.decode(key).is_ok_and(|bytes| bytes.len() > start.len() && bytes.starts_with(&start));
        if !is_key || line.trim().contains('\n') {
            return invalid("it is not one OpenSSH public key, such as the line in id_ed25519.pub");
        }
        let mut comment = words.collect::<Vec<_>>().join(" ");
        comment.truncate(comment.floor_char_boundary(MAX_NAME_LEN));
        Ok(Self { id: format!("{algorithm} {key}"), comment })
    }
}

/// Why a record was not written or deleted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// No reader would accept it, or it is not what the other party asked for.
    #[error("{0}")]
    Invalid(String),
    /// The record to delete, or one that the statement rests on, is not there.
    #[error("there is no record {0}")]
    Missing(AtUri),
    /// Another repo's record could not be read.
    #[error("cannot read {0}")]
    Unreadable(AtUri, #[source] FetchError),
    /// The account's PDS did not do it.
    #[error(transparent)]
    Account(#[from] AccountError),
}

fn invalid<T>(reason: impl Into<String>) -> Result<T, WriteError> {
    Err(WriteError::Invalid(reason.into()))
}

/// Writes statements to one account's repo.
pub struct Writer {
    account: Account,
    repos: Repos,
}

impl Writer {
    /// Writes as `account`, and reads other parties' records through `repos`.
    pub fn new(account: Account, repos: Repos) -> Self {
        Self { account, repos }
    }

    /// Writes the statement. A record that already says the same is kept, since a proof may pin its CID.
    pub async fn write(&self, statement: &Statement) -> Result<StrongRef, WriteError> {
        let uri = self.place(statement)?;
        let mut record = self.fields(statement).await?;
        record["$type"] = uri.collection().into();
        if let Some(existing) = self.read(&uri).await? {
            record["createdAt"] = existing.value["createdAt"].clone();
            if record == existing.value {
                return Ok(StrongRef { uri, cid: existing.cid });
            }
        }
        record["createdAt"] = timestamp(SystemTime::now())?;
        Ok(self.account.put_record(uri.collection(), uri.rkey(), &record).await?)
    }

    /// Deletes the statement's record. It must be there, or a mistyped revocation would seem to have worked.
    pub async fn delete(&self, statement: &Statement) -> Result<AtUri, WriteError> {
        let uri = self.place(statement)?;
        let record = self.require(&uri).await?.value;
        if let Statement::Mirror(operator, ..) = statement
            && record["challenge"].as_str().map(str::trim) != Some(operator.as_str())
        {
            return invalid(format!("{uri} does not name {operator}, and was left as it is"));
        }
        self.account.delete_record(uri.collection(), uri.rkey()).await?;
        Ok(uri)
    }

    /// Associates a guest for a contract, if its repo asks for just that and shows the nonce that it was given.
    pub async fn grant(
        &self,
        guest: Did,
        role: Role,
        contract: AtUri,
        nonce: &str,
        expires_at: SystemTime,
    ) -> Result<StrongRef, WriteError> {
        check_nonce(nonce)?;
        let own = self.account.did();
        let uri = record_uri(&guest, ASSOCIATION_REQUEST, &rkey::contract_scoped(role, own, &contract))?;
        let request = self.require(&uri).await?.value;
        let expected =
            [("authority", own.to_string()), ("service", role.to_string()), ("contract", contract.to_string())];
        if let Some((field, value)) = expected.iter().find(|(field, value)| request[field] != *value) {
            return invalid(format!("the {field} of {uri} is not {value}"));
        }
        let shown = request["nonce"].as_str().unwrap_or_default();
        if verify_slices_are_equal(shown.as_bytes(), nonce.as_bytes()).is_err() {
            return invalid(format!("{uri} has another nonce"));
        }
        let scope = Scope { contract: Some(contract), expires_at: Some(expires_at) };
        self.write(&Statement::Association(guest, role, scope)).await
    }

    /// The claims and associations at the usual keys that name `subject`, in either role. Each is a grant of its own.
    pub async fn standing_records(&self, subject: &Did) -> Result<Vec<AtUri>, WriteError> {
        let mut found = Vec::new();
        for role in [Role::Requester, Role::Bidder] {
            for collection in [KEYS, ASSOCIATION] {
                if let Ok(uri) = AtUri::new(self.account.did(), collection, &rkey::claim(role, subject))
                    && self.read(&uri).await?.is_some()
                {
                    found.push(uri);
                }
            }
        }
        Ok(found)
    }

    fn place(&self, statement: &Statement) -> Result<AtUri, WriteError> {
        let own = self.account.did();
        let (collection, rkey) = match statement {
            Statement::SignerBinding(key, _) => (KEYS, rkey::signer_binding(own, key)),
            Statement::Claim(subject, role) => (KEYS, rkey::claim(role, subject)),
            Statement::Association(subject, role, scope) => match &scope.contract {
                Some(contract) => (ASSOCIATION, rkey::contract_scoped(role, subject, contract)),
                None => (ASSOCIATION, rkey::claim(role, subject)),
            },
            Statement::Mirror(..) => (KEYS, rkey::MIRROR.into()),
            Statement::Request(contract, role, _) => {
                (ASSOCIATION_REQUEST, rkey::contract_scoped(role, contract.repo(), contract))
            }
            Statement::SshKey(key) => (KEYS, rkey::ssh_key(own, &key.id)),
        };
        record_uri(own, collection, &rkey)
    }

    async fn fields(&self, statement: &Statement) -> Result<Value, WriteError> {
        let own = self.account.did();
        Ok(match statement {
            Statement::SignerBinding(key, Role::Requester) => keys(key.as_str(), own, "market_requester"),
            Statement::SignerBinding(key, Role::Bidder) => keys(key.as_str(), own, "bidder_attestation"),
            Statement::Claim(subject, role) => keys(self.other_party(subject)?.as_str(), own, role.into()),
            Statement::Association(subject, role, scope) => self.association(subject, *role, scope).await?,
            Statement::Mirror(operator, role, proof) => self.mirror(operator, *role, proof.as_ref()).await?,
            Statement::Request(contract, role, nonce) => {
                let authority = self.other_party(contract.repo())?;
                check_contract(contract, authority)?;
                check_nonce(nonce)?;
                json!({"authority": authority, "service": role.to_string(), "contract": contract, "nonce": nonce})
            }
            Statement::SshKey(key) => {
                let mut record = keys(&key.id, own, "ssh");
                if !key.comment.is_empty() {
                    record["name"] = key.comment.as_str().into();
                }
                record
            }
        })
    }

    async fn association(&self, subject: &Did, role: Role, scope: &Scope) -> Result<Value, WriteError> {
        let mut record = json!({"subject": self.other_party(subject)?, "service": role.to_string()});
        match scope.expires_at {
            Some(time) if time <= SystemTime::now() => return invalid("the expiry has already passed"),
            Some(time) => record["expiresAt"] = timestamp(time)?,
            None if scope.contract.is_some() => return invalid("an association with a contract needs an expiry"),
            None => {}
        }
        if let Some(contract) = &scope.contract {
            check_contract(contract, self.account.did())?;
            record["contract"] = self.pin(contract).await?;
        }
        Ok(record)
    }

    async fn mirror(&self, operator: &Did, role: Role, proof: Option<&AtUri>) -> Result<Value, WriteError> {
        let mut record = keys(self.account.did().as_str(), self.other_party(operator)?, role.into());
        if let Some(proof) = proof {
            if proof.repo() != operator {
                return invalid(format!("the proof is not a record in {operator}"));
            }
            record["proof"] = self.pin(proof).await?;
        }
        Ok(record)
    }

    fn other_party<'a>(&self, did: &'a Did) -> Result<&'a Did, WriteError> {
        if did == self.account.did() {
            invalid(format!("{did} is the account that is signed in; name the other party"))
        } else if did.is_key() {
            invalid("a did:key has no repo; bind the key to a repo, and name that")
        } else {
            Ok(did)
        }
    }

    /// A strongRef to the record's present version.
    async fn pin(&self, uri: &AtUri) -> Result<Value, WriteError> {
        match self.require(uri).await?.cid {
            cid if cid.is_empty() => invalid(format!("the PDS reports no CID for {uri}")),
            cid => Ok(json!(StrongRef { uri: uri.clone(), cid })),
        }
    }

    async fn require(&self, uri: &AtUri) -> Result<Record, WriteError> {
        self.read(uri).await?.ok_or_else(|| WriteError::Missing(uri.clone()))
    }

    async fn read(&self, uri: &AtUri) -> Result<Option<Record>, WriteError> {
        if uri.repo() == self.account.did() {
            return Ok(self.account.get_record(uri.collection(), uri.rkey()).await?);
        }
        self.repos.get(uri).await.map_err(|why| WriteError::Unreadable(uri.clone(), why))
    }
}

fn keys(key_id: &str, challenge: &Did, service: &str) -> Value {
    json!({"keyId": key_id, "challenge": challenge, "service": service})
}

fn record_uri(repo: &Did, collection: &str, rkey: &str) -> Result<AtUri, WriteError> {
    AtUri::new(repo, collection, rkey).or_else(|_| invalid(format!("{rkey} is not allowed as a record's key")))
}

fn timestamp(time: SystemTime) -> Result<Value, WriteError> {
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_millis(time))
        .or_else(|_| invalid("the time is past the year 9999"))?;
    Ok(text.into())
}

fn check_contract(contract: &AtUri, authority: &Did) -> Result<(), WriteError> {
    if contract.repo() == authority && contract.collection() == ACCEPT {
        return Ok(());
    }
    invalid(format!("the contract is not a market.accept in {authority}"))
}

fn check_nonce(nonce: &str) -> Result<(), WriteError> {
    if (1..=MAX_NONCE_LEN).contains(&nonce.len()) {
        return Ok(());
    }
    invalid(format!("a nonce has 1 to {MAX_NONCE_LEN} bytes"))
}

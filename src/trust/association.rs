//! One step from a subject to its authority. Both repos must agree: a mirror alone never associates.

use std::time::SystemTime;

use serde_json::Value;

use super::inquiry::{Inquiry, refused, trimmed};
use super::{Denial, Kind, Role, collection, rkey};
use crate::identity::{Did, StrongRef};

const MENTION: &str = "app.bsky.richtext.facet#mention";

/// What a mirror asserts, and the authority must confirm.
pub struct Assertion<'a> {
    subject: &'a Did,
    pub authority: Did,
    role: &'static str,
    /// Why only a contract-scoped association will do, if that is so.
    pub needs_contract: Option<String>,
}

impl Kind {
    fn of(collection: &str) -> Option<Self> {
        match collection {
            collection::KEYS => Some(Self::Claim),
            collection::ASSOCIATION => Some(Self::Association),
            "app.bsky.feed.post" => Some(Self::BskyPost),
            "town.delve.feed.post" => Some(Self::DelvePost),
            _ => None,
        }
    }
}

impl Assertion<'_> {
    fn is_claimed_by(&self, record: &Value) -> bool {
        ["keyId", "challenge", "service"].map(|name| trimmed(record, name))
            == [self.subject.as_str(), self.authority.as_str(), self.role]
    }

    fn is_confirmed_by(&self, kind: Kind, record: &Value, post: &str) -> bool {
        let subject = self.subject.as_str();
        match kind {
            Kind::Claim => self.is_claimed_by(record),
            Kind::Association => record["subject"] == subject && record["service"] == self.role,
            Kind::BskyPost | Kind::DelvePost => {
                let facets = record["facets"].as_array().into_iter().flatten();
                let features = facets.flat_map(|facet| facet["features"].as_array().into_iter().flatten());
                let mentions =
                    features.filter(|feature| feature["$type"] == MENTION).map(|mention| mention["did"].as_str());
                trimmed(record, "text") == post.trim().replace("{did}", subject) && mentions.eq([Some(subject)])
            }
        }
    }
}

impl Inquiry<'_> {
    /// The repo that owns `subject`, and when that ends.
    pub async fn authority_of(&mut self, subject: &Did) -> Result<(Did, Option<SystemTime>), Denial> {
        if subject.is_key() {
            return refused("a did:key has no repo, and so no operator");
        }
        let Some(mirror) =
            self.read("mirror", subject, collection::KEYS, rkey::MIRROR).await?.map(|record| record.value)
        else {
            return refused(format!("{subject} has no mirror record that names an operator"));
        };
        let assertion = self.assertion(subject, &mirror)?;
        let expiry = match mirror.get("proof") {
            // Even a null proof decides alone.
            Some(proof) => self.follow_proof(&assertion, proof).await?,
            None => self.find_standing_record(&assertion).await?,
        };
        self.steps.push(format!("so {subject} is a {} of {}", assertion.role, assertion.authority));
        Ok((assertion.authority, expiry))
    }

    fn assertion<'s>(&self, subject: &'s Did, mirror: &Value) -> Result<Assertion<'s>, Denial> {
        let authority = trimmed(mirror, "challenge").parse::<Did>().ok().filter(|authority| authority != subject);
        let role =
            trimmed(mirror, "service").parse::<Role>().ok().filter(|_| trimmed(mirror, "keyId") == subject.as_str());
        let (Some(authority), Some(role)) = (authority, role) else {
            return refused(format!(
                "the mirror of {subject} needs itself as keyId, another DID as challenge, and a role as service"
            ));
        };
        let operators = &self.settings.operator;
        let needs_contract = if self.settings.require_contract {
            Some("only contract-scoped associations are accepted".to_owned())
        } else {
            let is_guest = !operators.is_empty() && !operators.contains(&authority);
            is_guest.then(|| format!("{authority} is not an operator here, and has no contract-scoped association"))
        };
        Ok(Assertion { subject, authority, role: role.into(), needs_contract })
    }

    async fn follow_proof(&mut self, assertion: &Assertion<'_>, proof: &Value) -> Result<Option<SystemTime>, Denial> {
        let Some(proof) = StrongRef::of(proof).filter(|proof| *proof.uri.repo() == assertion.authority) else {
            return refused(format!("the mirror's proof is not a record in {}", assertion.authority));
        };
        let Some(kind) = Kind::of(proof.uri.collection()).filter(|kind| self.settings.association_kinds.contains(kind))
        else {
            return refused(format!("a {} is not accepted as proof", proof.uri.collection()));
        };
        let record = self.read_pinned("proof", &proof).await?;
        self.judge(assertion, kind, proof.uri.collection(), &record).await
    }

    async fn judge(
        &mut self,
        assertion: &Assertion<'_>,
        kind: Kind,
        collection: &str,
        record: &Value,
    ) -> Result<Option<SystemTime>, Denial> {
        if record["$type"] != collection || !assertion.is_confirmed_by(kind, record, &self.settings.association_post) {
            return refused(format!("the {kind} does not name {} as a {}", assertion.subject, assertion.role));
        }
        // A post has no scope.
        self.check_scope(assertion, if matches!(kind, Kind::Claim | Kind::Association) { record } else { &Value::Null })
            .await
    }

    async fn find_standing_record(&mut self, assertion: &Assertion<'_>) -> Result<Option<SystemTime>, Denial> {
        let Assertion { subject, authority, role, needs_contract } = assertion;
        let (kinds, rkey) = (&self.settings.association_kinds, rkey::claim(role, subject));
        let mut reason =
            needs_contract.clone().unwrap_or_else(|| format!("{authority} has no claim or association for {subject}"));
        if kinds.contains(&Kind::Association)
            && let Some(record) = self.read("association", authority, collection::ASSOCIATION, &rkey).await?
        {
            match self.judge(assertion, Kind::Association, collection::ASSOCIATION, &record.value).await {
                Err(Denial::Refused(why)) if !self.has_failed_read => reason = self.steps.push_mut(why).clone(),
                verdict => return verdict,
            }
        }
        if !kinds.contains(&Kind::Claim) || needs_contract.is_some() {
            return refused(reason);
        }
        if self
            .read("claim", authority, collection::KEYS, &rkey)
            .await?
            .is_some_and(|it| assertion.is_claimed_by(&it.value))
        {
            return Ok(None);
        }
        let listed = self.repos.any(authority, collection::KEYS, |record| assertion.is_claimed_by(&record.value)).await;
        let listed = listed.map_err(|error| Denial::unreadable(format_args!("the claims of {authority}"), error))?;
        self.steps
            .push(format!("{} matching claim at another key in {authority}", if listed { "found a" } else { "no" }));
        if listed { Ok(None) } else { refused(reason) }
    }
}

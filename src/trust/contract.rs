//! The scope of an association: its expiry, and the contract that it lasts for.

use std::time::SystemTime;

use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::association::Assertion;
use super::inquiry::{Inquiry, refused};
use super::{Denial, collection, rkey};
use crate::identity::{Did, StrongRef};

impl Inquiry<'_> {
    /// Returns the record's `expiresAt`.
    pub async fn check_scope(
        &mut self,
        assertion: &Assertion<'_>,
        record: &Value,
    ) -> Result<Option<SystemTime>, Denial> {
        let expiry = match &record["expiresAt"] {
            Value::Null => None,
            text if text == "" => None,
            text => match text.as_str().and_then(|text| OffsetDateTime::parse(text, &Rfc3339).ok()) {
                Some(time) if SystemTime::now() < time => Some(time.into()),
                Some(time) => return refused(format!("the association expired at {time}")),
                None => return refused("the association's expiresAt is not an RFC 3339 time"),
            },
        };
        match (&record["contract"], &assertion.needs_contract) {
            (Value::Null, None) => {}
            (Value::Null, Some(reason)) => return refused(reason),
            _ if expiry.is_none() => return refused("an association with a contract needs an expiresAt"),
            (contract, _) => self.check_held(&assertion.authority, contract).await?,
        }
        Ok(expiry)
    }

    /// The authority has accepted a bid, the bidder has confirmed it, and neither has ended it.
    async fn check_held(&mut self, authority: &Did, contract: &Value) -> Result<(), Denial> {
        let is_own_accept = |it: &StrongRef| it.uri.repo() == authority && it.uri.collection() == collection::ACCEPT;
        let Some(contract) = StrongRef::of(contract).filter(is_own_accept) else {
            return refused(format!("the contract is not a market.accept in {authority}"));
        };
        let Some(bid) = StrongRef::of(&self.read_pinned("contract", &contract).await?["bid"]) else {
            return refused("the contract names no bid");
        };
        let (bidder, receipt_rkey) = (bid.uri.repo(), rkey::receipt(&contract));
        let receipt = self.read("receipt", bidder, collection::RECEIPT, &receipt_rkey).await?;
        if receipt.and_then(|receipt| StrongRef::of(&receipt.value["accept"])) != Some(contract) {
            return refused(format!("the bidder {bidder} has no receipt for the contract"));
        }
        let receipt = format!("at://{bidder}/{}/{receipt_rkey}", collection::RECEIPT);
        if self.read("release", authority, collection::RELEASE, &rkey::release(&receipt)).await?.is_some() {
            return refused("the contract has been released");
        }
        match self.read("termination", bidder, collection::TERMINATION, &rkey::termination(&receipt)).await? {
            Some(_) => refused("the bidder has terminated the contract"),
            None => Ok(()),
        }
    }
}

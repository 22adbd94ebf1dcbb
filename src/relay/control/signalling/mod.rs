//! The three ways in which a WebRTC link is signalled, and the records that two of them write.

pub mod announced;
pub mod ledger;
pub mod offers;
pub mod routes;

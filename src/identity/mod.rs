//! Identifiers, keys, service-auth tokens and attestations. Nothing here does I/O.

mod at_uri;
pub mod attestation;
mod cbor;
mod did_key;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod key_text;
mod label;
mod secret_key;
mod syntax;
mod token;

pub use at_uri::{AtUri, StrongRef};
use base64::alphabet;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
pub use cbor::{NotEncodable, record_cid};
pub use did_key::{Curve, DidKey, DidKeyError, HighS};
pub use key_text::KeyTextError;
pub use label::Label;
pub use secret_key::SecretKey;
pub use syntax::{Did, Nsid, SyntaxError};
pub(crate) use syntax::{before_fragment, is_dns_label};
pub(crate) use token::{EXPIRY_LEEWAY, unix_millis};
pub use token::{Grant, Token, TokenError, unix_time};

const ANY_PADDING: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
/// Standard base64, written with padding and read with or without it.
pub(crate) const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, ANY_PADDING);
/// URL-safe base64, written without padding and read with or without it.
pub(crate) const BASE64_URL: GeneralPurpose =
    GeneralPurpose::new(&alphabet::URL_SAFE, ANY_PADDING.with_encode_padding(false));

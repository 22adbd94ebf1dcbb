//! AT Protocol service-auth tokens.

use std::borrow::Cow;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use serde::Deserialize;
use serde_json::{Value, json};
use strum::VariantArray;

use super::{BASE64_URL, Curve, Did, DidKey, HighS, SecretKey};

const MAX_LEN: usize = 8 * 1024;
pub(crate) const EXPIRY_LEEWAY: f64 = 5.0;
const ISSUE_LEEWAY: f64 = 30.0;
/// Other JWTs that an account's key signs. None of them may stand in for service-auth.
const FOREIGN_TYPES: [&str; 3] = ["at+jwt", "refresh+jwt", "dpop+jwt"];

/// Seconds since 1970.
pub fn unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// Whole milliseconds since 1970, which survive JSON exactly.
pub(crate) fn unix_millis() -> u64 {
    (unix_time() * 1000.0) as u64
}

/// What a new token allows.
#[derive(Debug, Clone, Copy)]
pub struct Grant<'a> {
    /// Who calls: the signing key's did:key, or a repo whose DID document lists that key.
    pub issuer: &'a str,
    /// Who is called.
    pub audience: &'a str,
    /// The NSID of the method that is called.
    pub method: &'a str,
    /// How long the token is good for.
    pub lifetime: Duration,
}

impl Grant<'_> {
    /// The token, signed by `key`.
    pub fn sign(&self, key: &SecretKey) -> String {
        let now = unix_time() as u64;
        let header = json!({"typ": "JWT", "alg": key.did_key().curve().jwt_algorithm()});
        let claims = json!({
            "iss": self.issuer,
            "aud": self.audience,
            "lxm": self.method,
            "iat": now,
            "exp": now.saturating_add(self.lifetime.as_secs()),
            "jti": hex::encode(rand::random::<[u8; 16]>()),
        });
        key.sign_jwt(&header, &claims)
    }
}

impl SecretKey {
    /// A compact JWT with exactly this header and these claims.
    pub fn sign_jwt(&self, header: &Value, claims: &Value) -> String {
        let signed = format!("{}.{}", BASE64_URL.encode(header.to_string()), BASE64_URL.encode(claims.to_string()));
        format!("{signed}.{}", BASE64_URL.encode(self.sign(signed.as_bytes())))
    }
}

/// Why a token is no good.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// It is not a service-auth JWT.
    #[error("malformed token: {0}")]
    Malformed(&'static str),
    /// Its `exp` has passed.
    #[error("the token has expired; if it is new, check the clock")]
    Expired,
    /// Its `iat` or `nbf` is still to come.
    #[error("the token is dated in the future; check the clock")]
    Early,
    /// Its `lxm` names another method.
    #[error("the token's lxm must be {0}")]
    WrongMethod(String),
    /// The issuer's key did not sign it.
    #[error("the token's signature is not by its issuer's key")]
    BadSignature,
}

/// A well-formed token that is in date and for the right method. Its signature has not been checked.
pub struct Token<'a> {
    /// Who claims to have signed.
    pub issuer: Did,
    /// Whom it is for; nearly always one.
    pub audiences: Vec<String>,
    /// The last moment at which it passes, in seconds since 1970, leeway included.
    pub good_until: f64,
    /// Its `iat`, if it has one.
    pub issued_at: Option<f64>,
    curve: Curve,
    signed: &'a str,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
struct Header<'a> {
    #[serde(borrow)]
    alg: Cow<'a, str>,
    typ: Option<String>,
}

#[derive(Deserialize)]
struct Claims {
    iss: Option<String>,
    aud: Option<Value>,
    lxm: Option<String>,
    exp: Option<f64>,
    iat: Option<f64>,
    nbf: Option<f64>,
}

impl<'a> Token<'a> {
    /// Makes every check that needs no key. `now` is in seconds since 1970.
    pub fn parse(text: &'a str, method: &str, now: f64) -> Result<Self, TokenError> {
        use TokenError::Malformed;
        if text.len() > MAX_LEN {
            return Err(Malformed("it is over 8 KiB"));
        }
        let parts = text.rsplit_once('.').and_then(|(signed, last)| Some((signed, signed.split_once('.')?, last)));
        let (signed, (header, claims), signature) = parts.ok_or(Malformed("it is not a JWT of three parts"))?;
        let decode = |part| BASE64_URL.decode(part).map_err(|_| Malformed("a part is not base64url"));

        let curve = signing_curve(&decode(header)?)?;
        let claims: Claims = object(&decode(claims)?).ok_or(Malformed("its claims are not JSON of the right types"))?;
        let good_until = claims.exp.ok_or(Malformed("it has no exp"))? + EXPIRY_LEEWAY;
        if now > good_until {
            return Err(TokenError::Expired);
        }
        if [claims.iat, claims.nbf].into_iter().flatten().any(|start| start > now + ISSUE_LEEWAY) {
            return Err(TokenError::Early);
        }
        if claims.lxm.as_deref() != Some(method) {
            return Err(TokenError::WrongMethod(method.to_owned()));
        }
        // An older form names one of the issuer's services after a `#`.
        let issuer =
            Did::without_fragment(&claims.iss.unwrap_or_default()).map_err(|_| Malformed("its iss is not a DID"))?;
        let audiences = match claims.aud {
            Some(Value::String(one)) => vec![one],
            several => several.and_then(|list| serde_json::from_value(list).ok()).ok_or(Malformed("it has no aud"))?,
        };
        let signature = decode(signature)?;
        if signature.len() != 64 {
            return Err(Malformed("its signature is not 64 bytes"));
        }
        Ok(Self { issuer, audiences, good_until, issued_at: claims.iat, curve, signed, signature })
    }

    /// Identifies the token by its header and claims, since a signature has two spellings.
    pub fn fingerprint(&self) -> [u8; 24] {
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, self.signed.as_bytes());
        std::array::from_fn(|index| hash.as_ref()[index])
    }

    /// Whether `key` signed the token, with the algorithm that its header names.
    #[must_use]
    pub fn is_signed_by(&self, key: &DidKey) -> bool {
        self.curve == key.curve() && key.verifies(self.signed.as_bytes(), &self.signature, HighS::Accept)
    }
}

/// serde would also fill a struct from a list, which no other verifier takes for a JWT.
fn object<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Option<T> {
    serde_json::from_slice(json).ok().filter(|_| json.trim_ascii_start().starts_with(b"{"))
}

fn signing_curve(header: &[u8]) -> Result<Curve, TokenError> {
    let header: Header<'_> = object(header).ok_or(TokenError::Malformed("its header is not JSON with an alg"))?;
    // RFC 7515 section 4.1.9: a media type, in any case, with or without `application/`.
    let kind = header.typ.as_deref().and_then(|kind| kind.rsplit('/').next()).unwrap_or_default();
    if FOREIGN_TYPES.iter().any(|foreign| foreign.eq_ignore_ascii_case(kind)) {
        return Err(TokenError::Malformed("its typ is that of an access, refresh or DPoP token"));
    }
    let curve = Curve::VARIANTS.iter().find(|curve| curve.jwt_algorithm() == header.alg);
    curve.copied().ok_or(TokenError::Malformed("its alg must be ES256K or ES256"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: f64 = 1_000_000.0;

    /// The verdict on a good token with `changes` laid over its header and claims.
    fn verdict(changes: Value) -> Result<(), TokenError> {
        let key = SecretKey::generate(Curve::Secp256k1);
        let mut header = json!({"alg": "ES256K"});
        let mut claims = json!({"iss": key.did_key().as_str(), "aud": "did:web:a", "lxm": "a.b.c", "exp": NOW + 60.0});
        for (name, value) in changes.as_object().unwrap() {
            let part = if matches!(name.as_str(), "alg" | "typ") { &mut header } else { &mut claims };
            part[name] = value.clone();
        }
        let text = key.sign_jwt(&header, &claims);
        Token::parse(&text, "a.b.c", NOW)?.is_signed_by(key.did_key()).then_some(()).ok_or(TokenError::BadSignature)
    }

    #[test]
    fn clocks_may_differ_by_the_leeway_and_no_more() {
        assert_eq!(verdict(json!({"exp": NOW - 5.0, "iat": NOW + 30.0})), Ok(()));
        assert_eq!(verdict(json!({"exp": NOW - 6.0})), Err(TokenError::Expired));
        assert_eq!(verdict(json!({"iat": NOW + 31.0})), Err(TokenError::Early));
        assert_eq!(verdict(json!({"nbf": NOW + 31.0})), Err(TokenError::Early));
    }

    #[test]
    fn the_algorithm_must_fit_the_key() {
        assert_eq!(verdict(json!({"alg": "ES256"})), Err(TokenError::BadSignature));
    }

    #[test]
    fn an_audience_may_be_a_list() {
        assert_eq!(verdict(json!({"aud": ["did:web:a", "did:web:b"]})), Ok(()));
    }

    #[test]
    fn a_list_cannot_stand_for_the_header_or_the_claims() {
        let key = SecretKey::generate(Curve::P256);
        let claims = json!({"iss": "did:web:a", "aud": "did:web:b", "lxm": "a.b.c", "exp": NOW});
        let listed = json!(["did:web:a", "did:web:b", "a.b.c", NOW, null, null]);
        for (header, claims) in [(json!(["ES256", null]), claims), (json!({"alg": "ES256"}), listed)] {
            assert!(matches!(
                Token::parse(&key.sign_jwt(&header, &claims), "a.b.c", NOW),
                Err(TokenError::Malformed(_))
            ));
        }
    }

    #[test]
    fn the_method_is_required() {
        assert!(matches!(verdict(json!({"lxm": null})), Err(TokenError::WrongMethod(_))));
    }

    #[test]
    fn other_jwts_and_wrong_types_are_malformed() {
        for changes in [
            json!({"alg": "none"}),
            json!({"typ": "application/AT+JWT"}),
            json!({"typ": "dpop+jwt"}),
            json!({"exp": null}),
            json!({"exp": "soon"}),
            json!({"aud": null}),
            json!({"aud": 7}),
            json!({"iss": "did:plc:a\r\nx: y"}),
            json!({"jti": "x".repeat(MAX_LEN)}),
        ] {
            assert!(matches!(verdict(changes.clone()), Err(TokenError::Malformed(_))), "{changes}");
        }
    }
}

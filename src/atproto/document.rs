//! DID documents, reduced to their keys and services.

use serde::Deserialize;
use url::Url;

use crate::identity::{Curve, Did, DidKey};
use crate::settings::http_url;

/// Parsing a key costs a square root, and a peer writes the document.
const MAX_KEYS: usize = 32;
const MAX_URL_LEN: usize = 1024;

/// The usable keys and the services of a DID.
#[derive(Debug)]
pub struct DidDocument {
    keys: Vec<(String, DidKey)>,
    services: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Written {
    id: String,
    verification_method: Option<Vec<Method>>,
    service: Option<Vec<Service>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Method {
    id: String,
    #[serde(default)]
    r#type: String,
    public_key_multibase: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Service {
    id: String,
    service_endpoint: serde_json::Value,
}

impl DidDocument {
    /// Reads the document of `did`. One that names another DID is refused.
    pub fn parse(did: &Did, json: &[u8]) -> Result<Self, &'static str> {
        let written: Written = serde_json::from_slice(json).map_err(|_| "the reply is not a DID document")?;
        if written.id != did.as_str() {
            return Err("the document is that of another DID");
        }
        let fragment = |id: &str| id.strip_prefix(did.as_str()).unwrap_or(id).strip_prefix('#').map(str::to_owned);
        let methods = written.verification_method.into_iter().flatten().take(MAX_KEYS);
        let services = written.service.into_iter().flatten();
        Ok(Self {
            keys: methods.filter_map(|method| Some((fragment(&method.id)?, method.key()?))).collect(),
            services: services
                .filter_map(|service| Some((fragment(&service.id)?, service.service_endpoint.as_str()?.to_owned())))
                .collect(),
        })
    }

    /// The `#atproto` key, which signs the DID's tokens.
    pub fn signing_key(&self) -> Option<&DidKey> {
        self.keys.iter().find(|(id, _)| id == "atproto").map(|(_, key)| key)
    }

    /// Whether `key` is among the verification methods.
    pub fn lists(&self, key: &DidKey) -> bool {
        self.keys.iter().any(|(_, listed)| listed == key)
    }

    /// The endpoint of the service with this id, given without `#`.
    pub fn service(&self, id: &str) -> Option<&str> {
        self.services.iter().find(|(name, _)| name == id).map(|(_, endpoint)| endpoint.as_str())
    }

    /// That endpoint, if it is an HTTP URL of a sensible length.
    pub fn service_url(&self, id: &str) -> Option<Url> {
        http_url(self.service(id).filter(|url| url.len() <= MAX_URL_LEN)?).ok()
    }
}

impl Method {
    fn key(&self) -> Option<DidKey> {
        let text = self.public_key_multibase.as_deref().filter(|text| text.len() <= 128)?;
        // The two older types name the curve and write the bare point.
        let curve = match self.r#type.as_str() {
            "EcdsaSecp256k1VerificationKey2019" => Curve::Secp256k1,
            "EcdsaSecp256r1VerificationKey2019" => Curve::P256,
            _ => return DidKey::from_multikey(text).ok(),
        };
        DidKey::from_point(curve, &multibase::decode(text).ok()?.1).ok()
    }
}

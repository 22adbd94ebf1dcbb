//! From a handle to a DID.

use std::time::Duration;

use hickory_resolver::TokioResolver;
use hickory_resolver::proto::rr::RData;
use serde::Deserialize;
use url::Url;

use super::AccountError;
use super::web::{self, Web};
use crate::identity::Did;

const DNS_DEADLINE: Duration = Duration::from_secs(5);

/// Asks the handle's DNS, and then its web server.
pub async fn resolve(handle: &str, web: &Web) -> Result<Did, AccountError> {
    let unresolved = |why| AccountError::Handle(handle.into(), format!("_atproto.{handle} names no DID, and {why}"));
    if let Ok(dns) = TokioResolver::builder_tokio().and_then(|builder| builder.build())
        && let Some(did) = ask_dns(handle, &dns).await
    {
        return Ok(did);
    }
    let site = Url::parse(&format!("https://{handle}")).map_err(|error| unresolved(error.to_string()))?;
    ask_site(&site, web).await.map_err(|error| unresolved(error.to_string()))
}

pub async fn ask_pds(handle: &str, pds: &Url, web: &Web) -> Result<Did, AccountError> {
    #[derive(Deserialize)]
    struct Resolved {
        did: Did,
    }
    let mut url = web::xrpc(pds, "com.atproto.identity.resolveHandle");
    url.query_pairs_mut().append_pair("handle", handle);
    match web.get_json(&url).await {
        Ok(Resolved { did }) => Ok(did),
        Err(error @ AccountError::Refused { .. }) => Err(AccountError::Handle(handle.into(), error.to_string())),
        Err(error) => Err(error),
    }
}

/// A handle that names two DIDs names none.
async fn ask_dns(handle: &str, dns: &TokioResolver) -> Option<Did> {
    let found = tokio::time::timeout(DNS_DEADLINE, dns.txt_lookup(format!("_atproto.{handle}."))).await.ok()?.ok()?;
    let mut dids = found.answers().iter().filter_map(|record| match &record.data {
        RData::TXT(text) => text.to_string().strip_prefix("did=")?.parse().ok(),
        _ => None,
    });
    dids.next().filter(|first| dids.all(|other| other == *first))
}

async fn ask_site(site: &Url, web: &Web) -> Result<Did, AccountError> {
    let reply = web.send(web.get(&web::at(site, "/.well-known/atproto-did"))).await?.accepted(&[])?;
    String::from_utf8_lossy(&reply.body).trim().parse().map_err(|_| reply.bad("it is not a DID"))
}

#[cfg(test)]
mod tests {
    use hickory_resolver::config::{NameServerConfig, ResolverConfig};
    use hickory_resolver::net::runtime::TokioRuntimeProvider;
    use hickory_resolver::proto::op::Message;
    use hickory_resolver::proto::rr::Record;
    use hickory_resolver::proto::rr::rdata::TXT;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, UdpSocket};

    use super::*;
    use crate::tls::Roots;

    async fn with_txt_records(texts: &'static [&str]) -> Option<String> {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(async move {
            let mut packet = [0; 512];
            let (len, asker) = socket.recv_from(&mut packet).await.unwrap();
            let mut message = Message::from_vec(&packet[..len]).unwrap().into_response();
            let name = message.queries[0].name().clone();
            assert_eq!(name.to_string(), "_atproto.alice.test.");
            let record = |text: &&str| {
                Record::from_rdata(name.clone(), 1, RData::TXT(TXT::try_new(std::iter::once(text.as_bytes())).unwrap()))
            };
            message.add_answers(texts.iter().map(record));
            socket.send_to(&message.to_vec().unwrap(), asker).await.unwrap();
        });
        let mut server = NameServerConfig::udp(address.ip());
        server.connections[0].port = address.port();
        let config = ResolverConfig::from_parts(None, vec![], vec![server]);
        let dns = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()).build().unwrap();
        ask_dns("alice.test", &dns).await.map(|did| did.to_string())
    }

    #[tokio::test]
    async fn dns_must_name_exactly_one_did() {
        assert_eq!(with_txt_records(&["v=spf1", "did=did:plc:a"]).await.unwrap(), "did:plc:a");
        assert_eq!(with_txt_records(&["did=did:plc:a", "did=did:plc:b"]).await, None);
        assert_eq!(with_txt_records(&["did=nonsense"]).await, None);
    }

    #[tokio::test]
    async fn a_site_names_its_did_in_plain_text() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let site = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(async move {
            let (mut socket, mut head) = (listener.accept().await.unwrap().0, vec![0; 1024]);
            let len = socket.read(&mut head).await.unwrap();
            assert!(head[..len].starts_with(b"GET /.well-known/atproto-did "));
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\ndid:plc:a\n").await.unwrap();
        });
        let did = ask_site(&site, &Web::new(true, &Roots::default()).unwrap()).await.unwrap();
        assert_eq!(did.as_str(), "did:plc:a");
    }
}

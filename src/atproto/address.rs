//! Which addresses an outbound fetch may reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use ipnet::{Ipv4Net, Ipv6Net};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::sync::Semaphore;

/// Each takes one of Tokio's 512 blocking threads. A relay has two clients for names that peers choose.
const MAX_LOOKUPS: usize = 128;

const fn v4(a: u8, b: u8, c: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

/// IANA's special-purpose blocks, multicast and the reserved top.
const SPECIAL_V4: [Ipv4Net; 14] = [
    v4(0, 0, 0, 8),
    v4(10, 0, 0, 8),
    v4(100, 64, 0, 10),
    v4(127, 0, 0, 8),
    v4(169, 254, 0, 16),
    v4(172, 16, 0, 12),
    v4(192, 0, 0, 24),
    v4(192, 0, 2, 24),
    v4(192, 88, 99, 24),
    v4(192, 168, 0, 16),
    v4(198, 18, 0, 15),
    v4(198, 51, 100, 24),
    v4(203, 0, 113, 24),
    v4(224, 0, 0, 3),
];
const GLOBAL_UNICAST_V6: Ipv6Net = v6(0x2000, 0, 3);
/// Within global unicast: Teredo and its neighbours, 6to4, and documentation.
const SPECIAL_V6: [Ipv6Net; 4] = [v6(0x2001, 0, 23), v6(0x2002, 0, 16), v6(0x2001, 0xdb8, 32), v6(0x3fff, 0, 20)];
/// RFC 6052: how an IPv6-only network reaches the IPv4 address in the last 32 bits.
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

pub(crate) fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => !SPECIAL_V4.iter().any(|block| block.contains(&v4)),
        IpAddr::V6(v6) if NAT64.contains(&v6) => is_public(Ipv4Addr::from_bits(v6.to_bits() as u32).into()),
        IpAddr::V6(v6) => GLOBAL_UNICAST_V6.contains(&v6) && !SPECIAL_V6.iter().any(|block| block.contains(&v6)),
    }
}

/// RFC 6761 section 6.3 reserves these names for loopback, but not every system's resolver knows it.
pub(crate) fn is_localhost(name: &str) -> bool {
    name.trim_end_matches('.').rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost"))
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum AddressError {
    #[error("the address is not public")]
    NotPublic,
    #[error("only https is allowed without --allow-private-addresses")]
    NotHttps,
    #[error("the name does not resolve")]
    NoSuchName(#[source] std::io::Error),
}

/// Vets addresses where they are resolved, so the address that was checked is the one that is dialled.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AddressGuard {
    pub allow_private: bool,
}

impl AddressGuard {
    /// Checks what the resolver never sees: the scheme, and an address written in place of a name.
    pub fn check_url(self, url: &url::Url) -> Result<(), AddressError> {
        match url.host() {
            _ if self.allow_private => Ok(()),
            Some(url::Host::Ipv4(address)) if !is_public(address.into()) => Err(AddressError::NotPublic),
            Some(url::Host::Ipv6(address)) if !is_public(address.into()) => Err(AddressError::NotPublic),
            _ if url.scheme() != "https" => Err(AddressError::NotHttps),
            _ => Ok(()),
        }
    }
}

/// Resolves names through a guard. Each has turns of its own, so names that peers choose cannot hold up the operator's.
#[derive(Debug, Clone)]
pub(crate) struct Names {
    guard: AddressGuard,
    turns: Arc<Semaphore>,
}

impl Names {
    pub fn new(guard: AddressGuard) -> Self {
        Self { guard, turns: Arc::new(Semaphore::new(MAX_LOOKUPS)) }
    }

    pub async fn look_up(&self, name: &str) -> Result<Vec<SocketAddr>, AddressError> {
        let mut addresses: Vec<SocketAddr> = if is_localhost(name) {
            vec![(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()]
        } else {
            self.ask_system(name.to_owned()).await.map_err(AddressError::NoSuchName)?.collect()
        };
        addresses.retain(|address| self.guard.allow_private || is_public(address.ip()));
        if addresses.is_empty() { Err(AddressError::NotPublic) } else { Ok(addresses) }
    }

    async fn ask_system(&self, name: String) -> std::io::Result<std::vec::IntoIter<SocketAddr>> {
        let turn = self.turns.clone().acquire_owned().await;
        let lookup = tokio::task::spawn_blocking(move || {
            // A look-up cannot be stopped, so it keeps its turn when its caller gives up.
            let _turn = turn;
            (name, 0).to_socket_addrs()
        });
        lookup.await?
    }
}

impl Resolve for Names {
    fn resolve(&self, name: Name) -> Resolving {
        let names = self.clone();
        Box::pin(async move { Ok(Box::new(names.look_up(name.as_str()).await?.into_iter()) as Addrs) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn abandoned_lookups_keep_their_turns() {
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
        let (_inside, (_release, held)) = (runtime.enter(), tokio::sync::oneshot::channel::<()>());
        runtime.spawn_blocking(|| held.blocking_recv());
        let names = Names::new(AddressGuard { allow_private: true });
        for _ in 0..2 * MAX_LOOKUPS {
            assert!(futures_util::FutureExt::now_or_never(names.look_up("127.0.0.1")).is_none());
        }
        assert_eq!(names.turns.available_permits(), 0);
    }

    #[test]
    fn only_global_unicast_is_public() {
        let public = |text: &str| is_public(text.parse().unwrap());
        let special = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.31.0.1 192.168.0.1 224.0.0.1 \
                       255.255.255.255 :: ::1 ::ffff:10.0.0.1 64:ff9b::7f00:1 2002:7f00:1:: fc00::1 fe80::1 ff02::1";
        for address in special.split_whitespace() {
            assert!(!public(address), "{address}");
        }
        for address in ["9.9.9.9", "172.32.0.1", "2606:4700::1", "64:ff9b::909:909"] {
            assert!(public(address), "{address}");
        }
    }

    #[test]
    fn an_address_in_a_url_is_checked_in_any_spelling() {
        let check = |url: &str| AddressGuard { allow_private: false }.check_url(&url.parse().unwrap());
        for url in ["https://127.1/", "https://2130706433/", "https://[::ffff:127.0.0.1]/", "http://example.com/"] {
            assert!(check(url).is_err(), "{url}");
        }
        assert!(check("https://example.com/").is_ok());
    }
}

//! Every setting of the relay, each with its default and its reason. The command line, the variables and the
//! config file are all derived from these fields.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use crate::atproto::DirectorySettings;
use crate::identity::{Did, DidKey};
use crate::settings::{duration, duration_or_zero, hostname, http_url, size};

/// How a [`Relay`](super::Relay) runs. Start from `Settings::default()`.
#[derive(Debug, Clone, clap::Args)]
#[non_exhaustive]
pub struct Settings {
    /// The relay's public name; hosts are reached at LABEL.NAME
    #[arg(long, value_name = "NAME", default_value = "localhost", value_parser = hostname)]
    pub hostname: String,
    /// Where callers and hosts connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = public_address)]
    pub listen: SocketAddr,
    /// Listen on this unix socket instead of --listen, for a proxy that is then trusted
    #[arg(long, value_name = "PATH")]
    pub unix_socket: Option<PathBuf>,
    /// Other names that the relay answers to as it does to --hostname, or * for all
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = additional_host)]
    pub additional_hosts: Vec<String>,
    /// The id of the service in the relay's DID document
    #[arg(long, value_name = "ID", default_value = "xrpc_relay")]
    pub service_id: String,
    /// Close a link when the token that it registered with expires
    #[arg(long)]
    pub expire_sessions: bool,
    /// Where /metrics, /healthz, /readyz and the admin API are served; keep it private
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9464", value_parser = listen_address)]
    pub admin_listen: SocketAddr,
    /// A file that holds the bearer token of the admin API [default: the API is off]
    #[arg(long, value_name = "FILE")]
    pub admin_token_file: Option<PathBuf>,
    /// A folder for what must survive a restart [default: with --admin-token-file, one in your state folder]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Serve TLS with this PEM chain, for the hostname and its wildcard; it is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pub tls_cert_file: Option<PathBuf>,
    /// The PEM private key of --tls-cert-file
    #[arg(long, value_name = "FILE")]
    pub tls_key_file: Option<PathBuf>,
    /// The UDP port for all WebRTC links [default: no WebRTC]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    pub webrtc_listen: Option<SocketAddr>,
    /// The IP address, and the port if that differs too, at which hosts reach --webrtc-listen from outside a NAT
    #[arg(long, value_name = "ADDR")]
    pub webrtc_advertise: Option<super::Advertised>,
    /// A login of the relay's own, from `keyrelay login`, for WebRTC listeners that signal through records
    #[arg(long, value_name = "FILE")]
    pub account: Option<PathBuf>,
    /// Dial this repo's WebRTC listener, and serve it under the repo's label; #NAME picks its listen record
    #[arg(long, value_name = "DID[#NAME]", value_delimiter = ',')]
    pub webrtc_route: Vec<super::Route>,
    /// Proxies whose x-forwarded-* headers are believed, as addresses or CIDR blocks
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    pub trusted_proxies: Vec<IpNet>,
    /// Trusted proxies begin each connection with a PROXY header, of version 1 or 2
    #[arg(long)]
    pub proxy_protocol: bool,
    /// Admit these keys, and these repos as WebRTC listeners [default: any key, unless there is an --operator]
    #[arg(long, value_name = "DID", value_delimiter = ',', value_parser = allowed_did)]
    pub allowed_dids: Vec<Did>,
    /// Whose hosts are admitted besides.
    #[command(flatten)]
    pub trust: crate::trust::TrustSettings,
    /// Custom domains, and how they get certificates.
    #[command(flatten)]
    pub domains: DomainSettings,
    /// The cluster that this node is part of.
    #[command(flatten)]
    pub cluster: super::ClusterSettings,
    /// Deadlines.
    #[command(flatten)]
    pub timeouts: Timeouts,
    /// Bounds on sizes, counts and rates.
    #[command(flatten)]
    pub limits: Limits,
    /// Bounds on the event channel.
    #[command(flatten)]
    pub events: super::EventLimits,
    /// How token issuers are resolved.
    #[command(flatten)]
    pub directory: DirectorySettings,
}

/// Custom domains, and how they get certificates.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Custom domains and certificates")]
#[non_exhaustive]
pub struct DomainSettings {
    /// The DNS server for custom domains [default: the system's]
    #[arg(long, value_name = "ADDR", value_parser = dns_server)]
    pub dns_server: Option<SocketAddr>,
    /// How long an _xrpc record, or its absence, is believed
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    pub domain_refresh: Duration,
    /// Look-ups of unknown names a second from one address, with ten times as many at once; 0 turns the limit off
    #[arg(long, value_name = "COUNT", default_value = "10")]
    pub lookup_rate: u32,
    /// Get certificates from this ACME server, whose terms you thereby accept
    #[arg(long, value_name = "URL", value_parser = http_url)]
    pub acme_directory: Option<url::Url>,
    /// The contact of the ACME account
    #[arg(long, value_name = "ADDRESS")]
    pub acme_email: Option<String>,
    /// Certificates in PEM to trust for the ACME server, besides the system's
    #[arg(long, value_name = "FILE")]
    pub acme_ca_file: Option<PathBuf>,
    /// Where Caddy asks whether a name may have a certificate; keep it private
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    pub ask_listen: Option<SocketAddr>,
    /// Caddy's admin socket; names that Caddy routes then pass the ask too
    #[arg(long, value_name = "PATH")]
    pub caddy_admin_socket: Option<PathBuf>,
    /// Keep a route and an issuer for custom domains in Caddy
    #[arg(long)]
    pub caddy_custom_domains: bool,
}

/// The relay's deadlines.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Deadlines")]
#[non_exhaustive]
pub struct Timeouts {
    /// How long a host has to sign and return a nonce
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    pub nonce_ttl: Duration,
    /// How long a host has to start its answer, from the end of the request
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub request_timeout: Duration,
    /// How long a request waits for a host that has just left; under the 10 s that callers wait
    #[arg(long, value_name = "DURATION", default_value = "8s", value_parser = duration_or_zero)]
    pub reconnect_grace: Duration,
    /// How long a request's head may take to arrive
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub head_timeout: Duration,
    /// How long a buffered body may pause; it has this long in all, plus a second for each 64 KiB that has arrived
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub body_timeout: Duration,
    /// How long a caller's connection may go unused, an answer unread, or an upload stand still outside its answer; above the idle time of common proxies
    #[arg(long, value_name = "DURATION", default_value = "150s", value_parser = duration)]
    pub idle_timeout: Duration,
    /// How long open requests get to finish at shutdown
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = duration_or_zero)]
    pub shutdown_timeout: Duration,
}

/// The relay's bounds on sizes, counts and rates.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Limits")]
#[non_exhaustive]
pub struct Limits {
    /// A request's target and headers
    #[arg(long, value_name = "SIZE", default_value = "32KiB", value_parser = size)]
    pub max_head: usize,
    /// A nonce request, a registration or a WebRTC offer, which are read before the key is proven
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = size)]
    pub max_registration: usize,
    /// Signatures in one registration
    #[arg(long, value_name = "COUNT", default_value = "8")]
    pub max_signatures: NonZeroUsize,
    /// A callback's body; market receivers read no more
    #[arg(long, value_name = "SIZE", default_value = "2MiB", value_parser = size)]
    pub max_callback_body: usize,
    /// Any other request body on the json link, which cannot stream
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = size)]
    pub max_json_body: usize,
    /// Open or waiting callbacks per host, and as many other requests
    #[arg(long, value_name = "COUNT", default_value = "1024")]
    pub max_host_requests: NonZeroUsize,
    /// Callbacks queued per host, and as much again for other requests; one larger body may pass alone
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    pub max_host_queue: usize,
    /// Requests queued for all hosts together
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = size)]
    pub max_total_queue: usize,
    /// Answers and streams per host that callers have not read yet
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = size)]
    pub max_host_unread: usize,
    /// Answers and streams of all hosts together that callers have not read yet
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    pub max_total_unread: usize,
    /// WebRTC offers that have been answered and have not connected; each is dropped after 30 s
    #[arg(long, value_name = "COUNT", default_value = "1024")]
    pub max_pending_offers: NonZeroUsize,
    /// Registrations a second from one address (IPv6: one /64); 0 turns the limit off
    #[arg(long, value_name = "COUNT", default_value = "100")]
    pub registration_rate: u32,
    /// Calls of network.attested.verify a second from one address, with five times as many at once; 0 turns the limit off
    #[arg(long, value_name = "COUNT", default_value = "10")]
    pub verify_rate: u32,
    /// Registrations at once from one address [default: 20 times the rate]
    #[arg(long, value_name = "COUNT")]
    pub registration_burst: Option<NonZeroU32>,
}

impl Settings {
    /// Every way in which the settings contradict each other.
    pub(super) fn conflicts(&self) -> Vec<&'static str> {
        let (has_routes, has_webrtc) = (!self.webrtc_route.is_empty(), self.webrtc_listen.is_some());
        let (domains, has_socket) = (&self.domains, self.unix_socket.is_some());
        let (has_acme, keeps_caddy) = (domains.acme_directory.is_some(), domains.caddy_custom_domains);
        let cluster = &self.cluster;
        let cluster_parts =
            [!cluster.cluster.is_empty(), cluster.cluster_listen.is_some(), cluster.cluster_secret_file.is_some()];
        let rules = [
            (
                cluster_parts.contains(&true) && cluster_parts.contains(&false),
                "give --cluster, --cluster-listen and --cluster-secret-file together",
            ),
            (
                cluster
                    .cluster_advertise
                    .or(cluster.cluster_listen)
                    .is_some_and(|address| address.ip().is_unspecified()),
                "other nodes cannot dial --cluster-listen's address; give one that they can with --cluster-advertise",
            ),
            (
                cluster_parts[0] && self.timeouts.nonce_ttl > Duration::from_mins(30),
                "in a cluster, --nonce-ttl is at most 30m",
            ),
            (
                has_socket && (has_acme || self.tls_cert_file.is_some()),
                "--unix-socket carries no TLS; leave certificates to the proxy",
            ),
            (has_acme && self.state_dir.is_none(), "--acme-directory needs --state-dir, to keep certificates in"),
            (
                !has_acme && (domains.acme_email.is_some() || domains.acme_ca_file.is_some()),
                "--acme-email and --acme-ca-file need --acme-directory",
            ),
            (
                self.proxy_protocol && !has_socket && self.trusted_proxies.is_empty(),
                "--proxy-protocol needs --trusted-proxies or --unix-socket",
            ),
            (
                keeps_caddy && !(has_socket && domains.caddy_admin_socket.is_some()),
                "--caddy-custom-domains needs --unix-socket and --caddy-admin-socket",
            ),
            (
                keeps_caddy && self.hostname.split('.').count() < 3,
                "--caddy-custom-domains needs a --hostname of three or more labels",
            ),
            (
                self.tls_cert_file.is_some() != self.tls_key_file.is_some(),
                "give both --tls-cert-file and --tls-key-file, or neither",
            ),
            (
                has_routes && self.account.is_none(),
                "--webrtc-route needs --account, since offers are records in the relay's repo",
            ),
            (has_routes && !has_webrtc, "--webrtc-route needs --webrtc-listen"),
            (
                self.webrtc_listen.is_some_and(|address| address.ip() == std::net::Ipv6Addr::UNSPECIFIED),
                "--webrtc-listen on [::] would shut out IPv4 hosts; give 0.0.0.0, or for IPv6 alone one address of this machine",
            ),
            (self.webrtc_advertise.is_some() && !has_webrtc, "--webrtc-advertise needs --webrtc-listen"),
        ];
        rules.into_iter().filter_map(|(is_broken, rule)| is_broken.then_some(rule)).collect()
    }
}

impl Default for Settings {
    fn default() -> Self {
        crate::settings::defaults()
    }
}

pub(super) fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = match text.split_once(':') {
        Some(("", port)) if !port.starts_with(':') => format!("0.0.0.0:{port}").parse(),
        Some(("localhost", port)) => format!("127.0.0.1:{port}").parse(),
        _ => text.parse(),
    };
    address.map_err(|_| "write an address and a port, such as 127.0.0.1:8080 or [::]:8080")
}

/// A port alone means IPv6 too, on a machine that has it.
fn public_address(text: &str) -> Result<SocketAddr, &'static str> {
    let is_dual = text.starts_with(':') && std::net::UdpSocket::bind("[::]:0").is_ok();
    listen_address(text)
        .map(|address| if is_dual { (std::net::Ipv6Addr::UNSPECIFIED, address.port()).into() } else { address })
}

fn dns_server(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map(|address| SocketAddr::new(address, 53)).or_else(|_| listen_address(text))
}

fn additional_host(text: &str) -> Result<String, String> {
    let text = text.trim();
    if text == "*" || text.parse::<std::net::IpAddr>().is_ok() { Ok(text.into()) } else { hostname(text) }
}

fn allowed_did(text: &str) -> Result<Did, String> {
    let did: Did = text.trim().parse().map_err(|error| format!("{error}"))?;
    // A mistyped key would only show when its host is refused.
    if did.is_key() { did.as_str().parse::<DidKey>().map(|_| did).map_err(|error| error.to_string()) } else { Ok(did) }
}

fn network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    let network = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
    network.map_err(|_| "write an address or a block, such as 10.0.0.1 or 10.0.0.0/8")
}

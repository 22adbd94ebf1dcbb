//! The relay.
//!
//! A caller's request passes `accept`, `route` and `forward`, which finds the host's link in `registry`. A host's request
//! to open a link passes `control` and `admission`, and ends in `registry`.

mod accept;
mod admin;
mod admission;
mod cluster;
mod control;
mod domains;
mod forward;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod rate;
mod registry;
mod route;
mod settings;
mod stored;
mod turns;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use cluster::ClusterSettings;
use futures_util::future::OptionFuture;
pub use settings::{DomainSettings, Limits, Settings, Timeouts};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::accept::connection::Connections;
use self::accept::handshake::Tls;
use self::accept::listener::Listener;
use self::admin::disabled::Disabled;
use self::admin::faults::FaultLog;
use self::admin::feed::Feed;
use self::admin::metrics::Metrics;
use self::admission::Admission;
use self::cluster::Cluster;
use self::control::signalling::ledger::Ledger;
use self::control::signalling::offers::Offers;
use self::control::signalling::routes;
pub use self::control::signalling::routes::Route;
use self::domains::acme::Acme;
use self::domains::caddy::Caddy;
use self::domains::certificates::Certificates;
use self::domains::{Domains, caddy};
use self::rate::AddressRate;
use self::registry::Registry;
use self::turns::Turns;
use crate::account::Account;
use crate::events::hub::Hub;
pub use crate::events::session::EventLimits;
use crate::exchange::Budget;
use crate::gate::Gate;
pub use crate::link::webrtc::Advertised;
use crate::secret::SharedSecret;
use crate::tls::Roots;

/// How long links get to say goodbye, once requests have finished.
const LINK_CLOSE_DEADLINE: Duration = Duration::from_secs(3);

/// Why a relay could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// An address is taken or is not this machine's.
    #[error("cannot listen on {address}; stop what is using it or choose another --{setting}")]
    Listen {
        /// The setting that names the address.
        setting: &'static str,
        /// The address.
        address: String,
        /// What the system said.
        source: std::io::Error,
    },
    /// Settings contradict each other.
    #[error("{0}")]
    Conflict(String),
    /// The certificate or its key cannot be used.
    #[error("cannot serve TLS")]
    Tls(#[from] crate::tls::TlsError),
    /// The system's DNS settings cannot be used.
    #[error("cannot set up DNS for custom domains: {0}; name a server with --dns-server")]
    Dns(String),
    /// A file that a setting names cannot be used.
    #[error(transparent)]
    File(#[from] crate::files::FileError),
    /// What the relay has stored cannot be read.
    #[error("cannot use {}: {}. It was left as it is; restore it, or remove it to start afresh", .0.display(), .1)]
    State(std::path::PathBuf, String),
    /// The relay's login cannot be used.
    #[error(transparent)]
    Account(#[from] crate::account::AccountError),
    /// The outbound HTTP client could not be built.
    #[error("cannot set up outbound HTTP")]
    Client(#[from] reqwest::Error),
    /// The metrics could not be registered.
    #[error("cannot set up metrics")]
    Metrics(#[from] prometheus::Error),
}

/// A relay that has its ports and is ready to [`run`](Self::run).
pub struct Relay {
    state: Arc<State>,
    public: Listener,
    admin: Listener,
    ask: Option<Listener>,
    hops: Option<Listener>,
}

/// What all connections share.
pub(crate) struct State {
    settings: Settings,
    gate: Gate,
    turns: Turns,
    admission: Admission,
    verify_rate: AddressRate,
    registry: Arc<Registry>,
    offers: Option<Offers>,
    ledger: Option<Arc<Ledger>>,
    domains: Domains,
    certificates: Option<Arc<Certificates>>,
    acme: Option<Acme>,
    caddy: Option<Caddy>,
    hub: Arc<Hub>,
    event_budget: Arc<Budget>,
    feed: Feed,
    disabled: Disabled,
    admin_token: Option<SharedSecret>,
    metrics: Metrics,
    faults: FaultLog,
    cluster: Option<Cluster>,
    /// Cancelled when shutdown begins.
    leaving: CancellationToken,
    /// Cancelled next, in a cluster once the hosts have moved.
    draining: CancellationToken,
    /// Connections that have left HTTP behind: links, and callers' upgrades.
    upgraded: TaskTracker,
}

impl State {
    fn is_degraded(&self) -> bool {
        self.cluster.as_ref().is_some_and(Cluster::is_degraded)
    }
}

impl Relay {
    /// Takes the ports. Call it within a Tokio runtime.
    pub fn bind(settings: Settings) -> Result<Self, StartError> {
        if let conflicts @ [_, ..] = &settings.conflicts()[..] {
            return Err(StartError::Conflict(conflicts.join("; ")));
        }
        let tls_files = settings.tls_cert_file.as_ref().zip(settings.tls_key_file.as_ref());
        let certificates = tls_files.map(|(chain, key)| Certificates::load(chain, key)).transpose()?;
        let names = [&settings.hostname].into_iter().chain(&settings.additional_hosts).cloned().collect();
        let gate = Gate::new(names, &settings.directory, settings.trust.clone(), &Roots::default())?;
        let account = settings.account.as_ref().map(|file| Account::open(file, &Roots::default())).transpose()?;
        let admin_token = settings.admin_token_file.as_deref().map(SharedSecret::read).transpose()?;
        let (disabled, hub) = (
            Disabled::load(settings.state_dir.as_deref().filter(|_| settings.cluster.cluster.is_empty()))?,
            Arc::default(),
        );
        let (domains, acme) = (Domains::new(&settings)?, Acme::open(&settings)?);
        let mut public = match &settings.unix_socket {
            Some(path) => Listener::unix(path)?,
            None => Listener::tcp("listen", settings.listen, &settings)?,
        };
        public.tls = (certificates.is_some() || acme.is_some()).then(|| Arc::new(Tls::new()));
        public.has_proxy_header = settings.proxy_protocol;
        let ask =
            settings.domains.ask_listen.map(|address| Listener::tcp("ask-listen", address, &settings)).transpose()?;
        let admin = Listener::tcp("admin-listen", settings.admin_listen, &settings)?;
        let (cluster, hops) = Cluster::bind(&settings)?.unzip();
        let state = State {
            ledger: account.map(|account| Ledger::new(account, gate.trust.repos().clone())),
            gate,
            turns: Turns::new(),
            verify_rate: AddressRate::new(settings.limits.verify_rate, settings.limits.verify_rate.saturating_mul(5)),
            admission: Admission::new(&settings, cluster.as_ref()),
            cluster,
            leaving: CancellationToken::new(),
            registry: Registry::new(&settings),
            offers: Offers::bind(&settings)?,
            event_budget: Budget::new(settings.limits.max_total_unread),
            feed: Feed::new(&hub),
            domains,
            certificates,
            acme,
            caddy: settings.domains.caddy_admin_socket.as_deref().map(Caddy::new),
            hub,
            disabled,
            admin_token,
            metrics: Metrics::new()?,
            faults: FaultLog::default(),
            draining: CancellationToken::new(),
            upgraded: TaskTracker::new(),
            settings,
        };
        Ok(Self { state: Arc::new(state), public, admin, ask, hops })
    }

    /// Where callers and hosts connect. Its port is 0 on a unix socket.
    pub fn address(&self) -> SocketAddr {
        self.public.address
    }

    /// The URL by which clients reach the relay, unless a proxy stands in front of its TCP port.
    pub fn url(&self) -> String {
        if self.state.settings.unix_socket.is_some() {
            return format!("https://{}", self.state.settings.hostname);
        }
        let scheme = if self.public.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}:{}", self.state.settings.hostname, self.address().port())
    }

    /// The UDP port of WebRTC links, if there is one.
    pub fn webrtc_address(&self) -> Option<SocketAddr> {
        self.state.offers.as_ref().map(|offers| offers.port.address)
    }

    /// Where metrics are served.
    pub fn admin_address(&self) -> SocketAddr {
        self.admin.address
    }

    /// Serves until `shutdown` completes or an operator drains it. Then it reports not ready, stops accepting, finishes
    /// open requests, closes the links and returns.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        let Self { state, public, admin, ask, hops } = self;
        let (callers, operators) = (Connections::default(), Connections::default());
        for route in &state.settings.webrtc_route {
            state.upgraded.spawn(routes::keep_dialled(state.clone(), route.clone()));
        }
        if let Some(acme) = &state.acme {
            acme.start(&state, !state.certificates.as_ref().is_some_and(|files| files.cover(&state.settings.hostname)));
        }
        let caddy = state.caddy.as_ref().filter(|_| state.settings.domains.caddy_custom_domains);
        let serve_and_drain = async {
            let leave = async {
                state.leaving.run_until_cancelled(shutdown).await;
                state.leaving.cancel();
                OptionFuture::from(state.cluster.as_ref().map(|_| cluster::move_hosts_off(&state))).await;
            };
            tokio::select! {
                () = leave => {}
                never = public.accept(&state, &callers, route::answer) => match never {},
            }
            state.draining.cancel();
            if !callers.close(state.settings.timeouts.shutdown_timeout).await {
                tracing::warn!("some requests were still open at the shutdown deadline");
            }
            state.registry.close();
            state.upgraded.close();
            _ = tokio::time::timeout(LINK_CLOSE_DEADLINE, state.upgraded.wait()).await;
            if let Some(ledger) = &state.ledger {
                _ = tokio::time::timeout(LINK_CLOSE_DEADLINE, ledger.sweep()).await;
            }
        };
        tokio::select! {
            () = serve_and_drain => {}
            never = admin.accept(&state, &operators, admin::answer) => match never {},
            Some(never) = OptionFuture::from(state.certificates.as_ref().map(|it| it.reload_on_change(&state.faults))) => match never {},
            Some(never) = OptionFuture::from(state.ledger.as_ref().map(|it| it.keep_clean(&state.faults))) => match never {},
            Some(never) = OptionFuture::from(ask.map(|it| it.accept(&state, &operators, caddy::answer_ask))) => match never {},
            Some(never) = OptionFuture::from(caddy.map(|it| it.keep_configured(&state))) => match never {},
            Some(never) = OptionFuture::from(state.cluster.as_ref().zip(hops).map(|(it, hops)| it.run(&state, hops))) => match never {},
            never = state.faults.report_counts() => match never {},
        }
        OptionFuture::from(state.cluster.as_ref().map(Cluster::say_goodbye)).await;
        // The answer to a drain may still be on its way.
        operators.close(Duration::from_millis(250)).await;
    }
}

//! Staying in step with NATS. After any fault, a new connection starts from a full read and a full announcement.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::jetstream::kv::{Entry, Operation, Store};
use async_nats::jetstream::stream::{Config, DiscardPolicy};
use async_nats::{Client, ConnectOptions};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use percent_encoding::percent_decode_str;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::directory::Directory;
use super::mirrors::Mirrors;
use super::{Cluster, SPENT_FOR, Shared, directory, mirrors};
use crate::exchange::BodyError;
use crate::relay::State;
use crate::text::causes;

pub const DEADLINE: Duration = Duration::from_secs(3);
const BEAT_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// So that the marks of removed entries go away. Live ones are written again well before.
const DIRECTORY_LIFE: Duration = Duration::from_secs(24 * 3600);
const WRITES_AT_ONCE: usize = 256;
const FORMAT_VERSION: &str = "1";

pub struct Stores {
    pub client: Client,
    /// The subject of events.
    pub events: String,
    /// `nodes.<id>` and `hosts.<id>.<label>`.
    pub directory: Store,
    pub spent: Store,
    pub lasting: Store,
}

impl Stores {
    async fn open(relay: &State) -> Result<Self, BodyError> {
        let (settings, name) =
            (&relay.settings.cluster, format!("keyrelay_{}", relay.settings.hostname.replace('.', "_")));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let options = match settings.cluster.first().map(|server| (server.username(), server.password())) {
            Some((Some(user), Some(password))) => {
                ConnectOptions::with_user_and_password(decode(user), decode(password))
            }
            Some((Some(token), None)) => ConnectOptions::with_token(decode(token)),
            _ => ConnectOptions::new(),
        };
        let client =
            options.no_echo().max_reconnects(1).connection_timeout(DEADLINE).connect(&settings.cluster[..]).await?;
        let context = async_nats::jetstream::new(client.clone());
        let store = async |purpose: &str, max_age| {
            let bucket = format!("{name}_{purpose}_v{FORMAT_VERSION}");
            // `create_key_value` makes the same stream, but cannot read the account report of nats-server 2.9.
            let stream = Config {
                name: format!("KV_{bucket}"),
                subjects: vec![format!("$KV.{bucket}.>")],
                max_messages_per_subject: 1,
                max_age,
                num_replicas: settings.cluster_replicas.into(),
                discard: DiscardPolicy::New,
                allow_rollup: true,
                allow_direct: true,
                deny_delete: true,
                ..Config::default()
            };
            let found = context.get_or_create_stream(stream).await?.cached_info().config.clone();
            if found.max_age != max_age {
                // A bucket that forgets too soon would let a spent token work again.
                context.update_stream(Config { max_age, ..found }).await?;
            }
            Ok::<_, BodyError>(context.get_key_value(bucket).await?)
        };
        Ok(Self {
            directory: store("directory", DIRECTORY_LIFE).await?,
            spent: store("spent", SPENT_FOR).await?,
            lasting: store("lasting", Duration::ZERO).await?,
            events: format!("{name}.events"),
            client,
        })
    }

    /// Removes a node's entries without a word to watchers.
    pub async fn purge(&self, id: &str) -> Result<(), BodyError> {
        for key in [format!("hosts.{id}.>"), format!("nodes.{id}")] {
            timeout(DEADLINE, self.directory.stream.purge().filter(format!("{}{key}", self.directory.prefix)))
                .await??;
        }
        Ok(())
    }
}

pub async fn write(store: &Store, key: String, value: Option<Vec<u8>>) -> Result<(), BodyError> {
    match value {
        Some(value) => _ = timeout(DEADLINE, store.put(key, value.into())).await??,
        None => timeout(DEADLINE, store.delete(key)).await??,
    }
    Ok(())
}

pub(super) async fn keep_joined(relay: &Arc<State>, cluster: &Cluster) -> Infallible {
    let (mut directory, mut reports) = (Directory::default(), mirrors::tap(relay, cluster));
    loop {
        let session = async {
            let stores = Arc::new(timeout(3 * DEADLINE, Stores::open(relay)).await??);
            // All that still stands is reported afresh.
            while reports.try_recv().is_ok() {}
            tokio::select! {
                failed = follow(relay, cluster, &stores, &mut directory) => failed,
                failed = announce(relay, cluster, &stores) => failed,
                failed = beat(cluster, &stores) => failed,
                failed = mirrors::send(&stores, &mut reports) => failed,
            }
        };
        let Err(error) = session.await;
        cluster.stores.write().take();
        relay
            .faults
            .log("ClusterDegraded", &format!("NATS cannot be used, so no host can register here: {}", causes(&*error)));
        sleep(RETRY_AFTER).await;
    }
}

/// Fails if another node has taken this one for dead and purged its entries, so that they are written again.
async fn beat(cluster: &Cluster, stores: &Stores) -> Result<Infallible, BodyError> {
    let (key, address) = (format!("nodes.{}", cluster.id), Bytes::from(cluster.address.to_string()));
    let mut revision = timeout(DEADLINE, stores.directory.put(&key, address.clone())).await??;
    loop {
        sleep(BEAT_EVERY).await;
        revision = timeout(DEADLINE, stores.directory.update(&key, address.clone(), revision)).await??;
    }
}

/// Writes this node's hosts as they come and go.
async fn announce(relay: &State, cluster: &Cluster, stores: &Stores) -> Result<Infallible, BodyError> {
    loop {
        let local = relay.registry.hosts().into_iter().filter(|host| host.newest_local().is_some());
        local.for_each(|host| relay.registry.note_change(host.label()));
        let refresh_at = Instant::now() + DIRECTORY_LIFE / 3;
        while let Ok(labels) = timeout_at(refresh_at, relay.registry.changes()).await {
            let entries = labels.into_iter().map(|label| {
                Ok((format!("hosts.{}.{label}", cluster.id), directory::entry_of(relay, cluster, &label)))
            });
            let entries: Vec<Result<_, BodyError>> = entries.collect();
            stream::iter(entries)
                .try_for_each_concurrent(WRITES_AT_ONCE, |(key, entry)| write(&stores.directory, key, entry))
                .await?;
        }
    }
}

/// Applies what all nodes write. This node's own beats show that the watch is alive.
async fn follow(
    relay: &Arc<State>,
    cluster: &Cluster,
    stores: &Arc<Stores>,
    directory: &mut Directory,
) -> Result<Infallible, BodyError> {
    let open = async {
        let lasting = stores.lasting.watch_with_history(">").await?;
        Ok::<_, BodyError>((
            lasting,
            stores.directory.watch_with_history(">").await?,
            stores.client.subscribe(stores.events.clone()).await?,
            // Written while the watch is open, so it must come; and a watch that has come to it has caught up.
            stores.lasting.put("version", FORMAT_VERSION.into()).await?,
        ))
    };
    let (mut lasting, mut entries, mut events, newest) = timeout(DEADLINE, open).await??;
    let mut mirrors = Mirrors::start(relay);
    let (mut has_all_entries, mut heard, mut own_beats) = (false, Instant::now(), 0);
    let (mut has_all_lasting, mut lasting_heard) = (false, Instant::now());
    directory.excuse_silence();
    loop {
        tokio::select! {
            entry = timeout_at(heard + BEAT_EVERY + DEADLINE, entries.try_next()) => {
                let entry = entry??.ok_or("the watch ended")?;
                directory.apply(relay, cluster, &entry.key, value_of(&entry), has_all_entries);
                own_beats += usize::from(entry.key.strip_prefix("nodes.") == Some(&cluster.id));
                // `seen_current` rests on the server's count of what is pending. Order does not: only the first of this
                // node's beats can be older than this connection.
                (heard, has_all_entries) = (Instant::now(), entry.seen_current || own_beats >= 2);
                if entry.key.starts_with("nodes.") {
                    for id in directory.forget_the_dead() {
                        stores.purge(&id).await?;
                    }
                    mirrors.retain(|id| directory.knows(id));
                }
            }
            entry = lasting.try_next() => {
                let entry = entry?.ok_or("the watch ended")?;
                adopt(relay, cluster, &entry)?;
                (lasting_heard, has_all_lasting) = (Instant::now(), entry.revision >= newest);
            }
            () = sleep_until(lasting_heard + DEADLINE), if !has_all_lasting => return Err("a watch has stalled".into()),
            message = events.next() => {
                mirrors.apply(relay, &message.ok_or("the subscription ended")?.payload);
            }
        }
        if has_all_entries && has_all_lasting && cluster.is_degraded() {
            *cluster.stores.write() = Some(stores.clone());
            cluster.has_joined.store(true, Relaxed);
            tracing::info!(node = cluster.id, "joined the cluster");
        }
    }
}

fn value_of(entry: &Entry) -> Option<&[u8]> {
    (entry.operation == Operation::Put).then_some(&entry.value)
}

fn adopt(relay: &Arc<State>, cluster: &Cluster, entry: &Entry) -> Result<(), BodyError> {
    let Some((Ok(kind), name)) = entry.key.split_once('.').map(|(kind, name)| (kind.parse(), name)) else {
        return Ok(());
    };
    let value = value_of(entry).map(|sealed| cluster.keys.unseal(sealed));
    match (kind, &relay.acme, value) {
        (Shared::Disabled, _, value) => relay.disabled.adopt(&relay.registry, name, value.is_some()),
        (Shared::Challenge, Some(acme), digest) => acme.set_challenge(name, digest.flatten().as_deref())?,
        (Shared::Certificate, Some(acme), Some(Some(issued))) => acme.adopt(relay, name, &issued)?,
        _ => {}
    }
    Ok(())
}

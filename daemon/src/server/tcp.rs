//! Accepts clients on other hosts. Until its handshake is over, a peer may be anyone.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_rustls::TlsAcceptor;

use super::access::{Caller, Origin};
use super::connections::{Accepted, Connection, RETRY};
use super::limits::{Clients, ConnectionSlot};
use super::unread::Budget;
use crate::handles::ApiRefusals;
use crate::settings;
use crate::tls::Credentials;

const HANDSHAKE: Duration = Duration::from_secs(5);
const HANDSHAKES_AT_ONCE: usize = 256;
/// How often the certificates' files are read again, so that renewing them needs no restart.
const REREAD: Duration = Duration::from_secs(5);
/// After this much silence the kernel checks that the peer is still there.
const KEEPALIVE: Duration = Duration::from_secs(120);
/// The least time between two refusals in the log.
const LOG_PERIOD: Duration = Duration::from_secs(1);

/// A bound port, with the certificates to serve it.
pub struct Tcp {
    listener: std::net::TcpListener,
    settings: settings::Tcp,
    credentials: Credentials,
}

impl Tcp {
    /// Checks the certificates, if the settings ask for a port.
    pub fn check(settings: &settings::Tcp) -> anyhow::Result<()> {
        settings.listen.map_or(Ok(()), |_| Credentials::read(settings).map(drop))
    }

    /// `None` unless the settings ask for a port.
    pub fn bind(settings: &settings::Tcp) -> anyhow::Result<Option<Self>> {
        let Some(address) = settings.listen else { return Ok(None) };
        let credentials = Credentials::read(settings)?;
        let failed = |error| anyhow::anyhow!("cannot listen on {address}: {error}; change tcp.listen");
        let listener = std::net::TcpListener::bind(address).map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        tracing::info!("serving TLS on {}", listener.local_addr().map_err(failed)?);
        Ok(Some(Self { listener, settings: settings.clone(), credentials }))
    }

    pub(super) fn accept(
        self,
        budget: Arc<Budget>,
        counts: Arc<ApiRefusals>,
        accepted: Accepted,
    ) -> io::Result<()> {
        let listener = TcpListener::from_std(self.listener)?;
        let (renewed, credentials) = watch::channel(Arc::new(self.credentials));
        let reread = move || reread(&self.settings, &renewed);
        std::thread::Builder::new().name("certificates".into()).spawn(reread)?;
        let (refused, refusals) = mpsc::channel(1);
        tokio::spawn(log(refusals));
        tokio::spawn(async move {
            let (mut hosts, room) =
                (Clients::new(budget, counts), Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE)));
            while let Ok(place) = Arc::clone(&room).acquire_owned().await {
                let Ok((stream, peer)) = listener.accept().await else {
                    tokio::time::sleep(RETRY).await;
                    continue;
                };
                let Some(slot) = hosts.slot(peer.ip()) else {
                    let _ = refused.try_send((peer, "too many connections".to_owned()));
                    continue;
                };
                let shake = handshake(stream, peer, slot, Arc::clone(&credentials.borrow()));
                let (accepted, refused) = (accepted.clone(), refused.clone());
                tokio::spawn(async move {
                    let outcome = tokio::time::timeout(HANDSHAKE, shake).await;
                    drop(place);
                    match outcome.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
                        Ok(connection) => drop(accepted.send(Ok(connection)).await),
                        Err(error) => drop(refused.try_send((peer, error.to_string()))),
                    }
                });
            }
        });
        Ok(())
    }
}

async fn handshake(
    stream: TcpStream,
    peer: SocketAddr,
    slot: ConnectionSlot,
    credentials: Arc<Credentials>,
) -> io::Result<Connection> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
    let stream = TlsAcceptor::from(Arc::clone(&credentials.config)).accept(stream).await?;
    let own = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let is_operator = own.is_some_and(|own| credentials.operators.contains(own));
    Ok(Connection::new(stream, Some(slot), Caller { origin: Origin::Host(peer.ip()), is_operator }))
}

/// Rereads the certificates on a thread of its own, since the files may be on a file system that hangs.
fn reread(settings: &settings::Tcp, renewed: &watch::Sender<Arc<Credentials>>) {
    let mut complained: Option<Instant> = None;
    while !renewed.is_closed() {
        std::thread::sleep(REREAD);
        match Credentials::read(settings) {
            Ok(credentials) => drop(renewed.send_replace(Arc::new(credentials))),
            Err(_) if complained.is_some_and(|when| when.elapsed() < 100 * REREAD) => {}
            Err(error) => {
                tracing::warn!("{error}; the earlier certificates stay in use");
                complained = Some(Instant::now());
            }
        }
    }
}

async fn log(mut refusals: mpsc::Receiver<(SocketAddr, String)>) {
    while let Some((peer, cause)) = refusals.recv().await {
        tracing::warn!("refused a TLS client at {peer}: {cause}");
        tokio::time::sleep(LOG_PERIOD).await;
    }
}

//! Accepts connections, names their callers, and keeps any one user from taking all descriptors.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tonic::transport::server::Connected;

use super::access::{Caller, Operators};

/// For a user who is no operator, and for another host.
pub const CONNECTIONS_PER_CLIENT: usize = 64;
/// The wait after a failed `accept`, which would fail again at once.
pub const RETRY: Duration = Duration::from_millis(100);

pub type Accepted = mpsc::Sender<Result<Connection, Infallible>>;

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub struct Connection {
    stream: Box<dyn Duplex>,
    /// Shared by all of a client's connections, so that its count of references counts them.
    _client: Arc<()>,
    caller: Caller,
}

impl Connection {
    pub fn new(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        client: Arc<()>,
        caller: Caller,
    ) -> Self {
        Self { stream: Box::new(stream), _client: client, caller }
    }
}

pub fn accept(
    listener: std::os::unix::net::UnixListener,
    operators: Operators,
    accepted: Accepted,
) -> io::Result<()> {
    let listener = UnixListener::from_std(listener)?;
    tokio::spawn(async move {
        let mut users = HashMap::<u32, Arc<()>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            let Ok(peer) = stream.peer_cred() else { continue };
            let caller = operators.identify(peer);
            users.retain(|_, user| Arc::strong_count(user) > 1);
            let user = users.entry(peer.uid()).or_default();
            if !caller.is_operator && Arc::strong_count(user) > CONNECTIONS_PER_CLIENT {
                continue;
            }
            if accepted.send(Ok(Connection::new(stream, user.clone(), caller))).await.is_err() {
                return;
            }
        }
    });
    Ok(())
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

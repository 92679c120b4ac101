//! Accepts connections, and names their callers.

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

use super::access::Caller;
use super::client_socket::ClientSocket;
use super::identify::Identifier;
use super::limits::{Clients, ConnectionSlot, End};
use super::sender::Confirmation;
use super::unread::Budget;
use crate::handles::Handles;
use crate::os::Closer;

/// The wait after a failed `accept`, which would fail again at once.
pub const RETRY: Duration = Duration::from_millis(100);

pub type Accepted = mpsc::Sender<Result<Connection, Infallible>>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// The other end of a connection.
#[derive(Clone)]
pub struct Peer {
    caller: Caller,
    /// On the Unix socket: the user, and whether the caller is the process that was examined.
    confirmation: Option<(u32, Confirmation)>,
    /// The connection's share of the limits. `None` for an operator on the Unix socket, who has no limits.
    pub slot: Option<Arc<ConnectionSlot>>,
}

impl Peer {
    /// Waits until the caller is known for certain.
    pub async fn confirmed(self) -> Caller {
        let Some((uid, mut confirmation)) = self.confirmation else { return self.caller };
        let is_same = confirmation.wait_for(Option::is_some).await.is_ok_and(|it| *it == Some(true));
        if is_same { self.caller } else { Caller::unknown(uid) }
    }
}

pub struct Connection {
    stream: Box<dyn Duplex>,
    peer: Peer,
    end: Option<End>,
}

impl Connection {
    pub fn new(stream: impl Duplex + 'static, slot: Option<ConnectionSlot>, caller: Caller) -> Self {
        let end = slot.as_ref().map(ConnectionSlot::end);
        let peer = Peer { caller, confirmation: None, slot: slot.map(Arc::new) };
        Self { stream: Box::new(stream), peer, end }
    }

    /// The stream, unless the connection is to be closed. Writes ask too, since the server reads nothing
    /// while some of them wait.
    fn stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut dyn Duplex>> {
        if self.end.as_mut().is_some_and(|end| end.as_mut().poll(cx).is_ready()) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut *self.stream))
    }
}

pub fn accept(
    listener: std::os::unix::net::UnixListener,
    identifier: Identifier,
    handles: Handles,
    budget: Arc<Budget>,
    accepted: Accepted,
) -> io::Result<()> {
    let listener = UnixListener::from_std(listener)?;
    tokio::spawn(async move {
        let mut clients = Clients::new(budget, Arc::clone(&handles.refusals));
        let (closer, mut has_paused) = (Closer::default(), false);
        loop {
            // Even turning a client away can leave a connection to close.
            if closer.is_full() {
                if !std::mem::replace(&mut has_paused, true) {
                    tracing::warn!(
                        "clients of the API have sent too many descriptors whose close blocks; \
                         while that lasts, new connections to its Unix socket wait"
                    );
                }
                tokio::time::sleep(RETRY).await;
                continue;
            }
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            let Ok((mut socket, peer)) = ClientSocket::new(stream, closer.clone()) else { continue };

            let (caller, process) = identifier.identify(peer, &handles.snapshot()).unzip();
            let caller = caller.unwrap_or(Caller::unknown(peer.uid()));
            let slot = if caller.is_operator { None } else { clients.slot(caller.limit_key(peer.uid())) };
            if slot.is_none() && !caller.is_operator {
                continue;
            }
            let Ok(confirmation) = process.map(|it| socket.confirm_sender(it)).transpose() else { continue };
            let mut connection = Connection::new(socket, slot, caller);
            connection.peer.confirmation = confirmation.map(|it| (peer.uid(), it));
            if accepted.send(Ok(connection)).await.is_err() {
                return;
            }
        }
    });
    Ok(())
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_shutdown(cx)
    }
}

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
use tokio::time::Sleep;
use tonic::transport::server::Connected;
use tonic::{Request, Status};

use super::access::{Caller, Operators};
use super::limits::{Clients, Refusals, Seat};

/// How long a connection past a limit is kept. Its client may connect again, and find room.
const TIME_TO_HEAR: Duration = Duration::from_secs(2);
/// The wait after a failed `accept`, which would fail again at once.
pub const RETRY: Duration = Duration::from_millis(100);

pub type Accepted = mpsc::Sender<Result<Connection, Infallible>>;

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// The other end of a connection.
#[derive(Clone)]
pub struct Peer {
    caller: Caller,
    /// An operator on this host needs none.
    pub seat: Option<Arc<Seat>>,
}

impl Peer {
    pub fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
        let caller = request.extensions().get::<Self>().map(|peer| peer.caller);
        caller.ok_or_else(|| Status::unauthenticated("the connection has no credentials"))
    }
}

pub struct Connection {
    stream: Box<dyn Duplex>,
    peer: Peer,
    end: Option<Pin<Box<Sleep>>>,
}

impl Connection {
    pub fn new(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        seat: Option<Seat>,
        caller: Caller,
    ) -> Self {
        let is_refused = seat.as_ref().is_some_and(|seat| seat.refusal.is_some());
        let end = is_refused.then(|| Box::pin(tokio::time::sleep(TIME_TO_HEAR)));
        Self { stream: Box::new(stream), peer: Peer { caller, seat: seat.map(Arc::new) }, end }
    }
}

pub fn accept(
    listener: std::os::unix::net::UnixListener,
    operators: Operators,
    refusals: Arc<Refusals>,
    accepted: Accepted,
) -> io::Result<()> {
    let listener = UnixListener::from_std(listener)?;
    tokio::spawn(async move {
        let mut users = Clients::new(refusals);
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            let Ok(peer) = stream.peer_cred() else { continue };
            let caller = operators.identify(peer);
            let seat = if caller.is_operator { None } else { users.seat(peer.uid()) };
            if seat.is_none() && !caller.is_operator {
                continue;
            }
            if accepted.send(Ok(Connection::new(stream, seat, caller))).await.is_err() {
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
        if self.end.as_mut().is_some_and(|end| end.as_mut().poll(cx).is_ready()) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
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

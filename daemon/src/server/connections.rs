//! Accepts connections, names their callers, and keeps any one user from taking all descriptors.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio_stream::Stream;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

use super::access::{Caller, Operators};

const CONNECTIONS_PER_USER: usize = 64;
/// The wait after a failed `accept`, which would fail again at once.
const RETRY: Duration = Duration::from_millis(100);

pub struct Connection {
    stream: UnixStream,
    /// Shared by all of a user's connections, so that its count of references counts them.
    _user: Arc<()>,
    caller: Caller,
}

pub fn accept(
    listener: std::os::unix::net::UnixListener,
    operators: Operators,
) -> io::Result<impl Stream<Item = Result<Connection, Infallible>>> {
    let listener = UnixListener::from_std(listener)?;
    let (accepted, connections) = mpsc::channel(1);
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
            let user = users.entry(caller.uid).or_default();
            if !caller.is_operator && Arc::strong_count(user) > CONNECTIONS_PER_USER {
                continue;
            }
            if accepted.send(Ok(Connection { stream, _user: user.clone(), caller })).await.is_err() {
                return;
            }
        }
    });
    Ok(ReceiverStream::new(connections))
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

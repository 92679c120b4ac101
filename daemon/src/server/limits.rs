//! What one client may hold, so that none crowds out another. A client is a user, a container or another host.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hash;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http_body::Frame;
use http_body_util::BodyExt;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;
use tonic::codegen::Bytes;
use tonic::codegen::http::{HeaderMap, Request, Response};
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::ServiceExt;

use super::connections::Peer;
use super::unread::{Account, Budget, Charge};
use crate::handles::ApiRefusals;

pub const STREAMS_PER_CONNECTION: u32 = 64;
pub const REQUEST_BYTES: usize = 64 << 10;
const CONNECTIONS: usize = 64;
/// Connections past a limit that are kept for a moment, to tell them so. Any more are closed at once.
const SURPLUS: usize = 8;
/// How long a connection past a limit is kept. Its client may connect again, and find room.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
/// Fewer than a connection's streams, so that one more can be refused.
const WATCHERS: usize = 32;
/// Other calls that are being answered, or whose answers are unread. This bounds the queries that a client
/// can put in the history's queue ahead of another's.
const CALLS: usize = 16;
/// How long a further call waits for one of those to end.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// Of all clients of one socket together.
const ALL_CONNECTIONS: usize = 1024;
/// A client whose unread answers take this much gets no further one.
const UNREAD_BYTES: usize = 32 << 20;
/// Of all clients of all sockets together.
const ALL_UNREAD_BYTES: usize = 128 << 20;

/// The methods whose calls last for as long as their clients like.
const ENDLESS: [&str; 2] = ["/Watch", "/ServerReflectionInfo"];

/// The one budget for the unread answers of every socket's clients.
pub fn budget(refusals: Arc<ApiRefusals>) -> Arc<Budget> {
    Budget::new(ALL_UNREAD_BYTES, UNREAD_BYTES, refusals)
}

pub struct Client {
    connections: Arc<Semaphore>,
    surplus: Arc<Semaphore>,
    watchers: Arc<Semaphore>,
    calls: Arc<Semaphore>,
    unread: Arc<Account>,
    turn: Mutex<()>,
    refusals: Arc<ApiRefusals>,
}

impl Client {
    /// Lets every other client go between two of this one's calls, however many it makes at once.
    async fn add_call(&self) -> Result<OwnedSemaphorePermit, Status> {
        let Ok(Ok(place)) = tokio::time::timeout(CALL_TIMEOUT, Arc::clone(&self.calls).acquire_owned()).await
        else {
            self.refusals.calls.fetch_add(1, Relaxed);
            return Err(Status::resource_exhausted(format!(
                "you have {CALLS} calls under way or unread, which is the limit; read their answers or end them first"
            )));
        };
        let _turn = self.turn.lock().await;
        tokio::task::yield_now().await;
        Ok(place)
    }

    fn add_watcher(&self) -> Result<OwnedSemaphorePermit, Status> {
        Arc::clone(&self.watchers).try_acquire_owned().map_err(|_| {
            self.refusals.watchers.fetch_add(1, Relaxed);
            Status::resource_exhausted(format!(
                "you have {WATCHERS} watches, which is the limit; end one first"
            ))
        })
    }
}

/// A connection's share of the limits, which is given back once the connection and its calls are over.
pub struct ConnectionSlot {
    client: Arc<Client>,
    /// The answer to every call, if the connection is past a limit.
    pub refusal: Option<Status>,
    _permits: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl ConnectionSlot {
    /// Completes when the connection is to be closed, and at each poll from then on.
    pub fn end(&self) -> End {
        match self.refusal {
            Some(_) => Box::pin(tokio::time::sleep(REFUSAL_TIMEOUT)),
            None => Box::pin(self.client.unread.evicted()),
        }
    }
}

pub type End = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The clients of one socket.
pub struct Clients<K> {
    known: HashMap<K, Arc<Client>>,
    room: Arc<Semaphore>,
    budget: Arc<Budget>,
    refusals: Arc<ApiRefusals>,
}

impl<K: Eq + Hash> Clients<K> {
    pub fn new(budget: Arc<Budget>, refusals: Arc<ApiRefusals>) -> Self {
        Self { known: HashMap::new(), room: Arc::new(Semaphore::new(ALL_CONNECTIONS)), budget, refusals }
    }

    /// `None` if the connection is to be closed unanswered.
    pub fn slot(&mut self, key: K) -> Option<ConnectionSlot> {
        let places = |count| Arc::new(Semaphore::new(count));
        self.known.retain(|_, client| Arc::strong_count(client) > 1);
        let client = Arc::clone(self.known.entry(key).or_insert_with(|| {
            Arc::new(Client {
                connections: places(CONNECTIONS),
                surplus: places(SURPLUS),
                watchers: places(WATCHERS),
                calls: places(CALLS),
                unread: self.budget.open_account(),
                turn: Mutex::default(),
                refusals: Arc::clone(&self.refusals),
            })
        }));
        let take = |places: &Arc<Semaphore>| Arc::clone(places).try_acquire_owned().ok();
        let reason = match (take(&client.connections), take(&self.room)) {
            (Some(own), room @ Some(_)) => {
                return Some(ConnectionSlot { client, refusal: None, _permits: (own, room) });
            }
            (None, _) => format!("you hold {CONNECTIONS} connections, which is the limit; close one first"),
            (_, None) => {
                format!("the daemon holds {ALL_CONNECTIONS} connections, which is the limit; try later")
            }
        };
        self.refusals.connections.fetch_add(1, Relaxed);
        let surplus = take(&client.surplus)?;
        Some(ConnectionSlot {
            client,
            refusal: Some(Status::resource_exhausted(reason)),
            _permits: (surplus, None),
        })
    }
}

/// Part of an answer, which counts against its client's calls and unread bytes until it has been sent.
#[derive(derive_more::AsRef)]
struct Unsent {
    #[as_ref([u8])]
    bytes: Bytes,
    _place: Arc<OwnedSemaphorePermit>,
    _charge: Charge,
}

/// Charges each part of an answer to the client, and ends the answer at the first that is refused.
/// Hyper takes a part before it waits for the client's window, so a window of zero hides nothing.
fn charged(body: Body, place: OwnedSemaphorePermit, account: Arc<Account>) -> Body {
    // Tonic's encoder keeps the buffer of a stream's last part, so that part stays charged until the next is made.
    let (place, mut last) = (Arc::new(place), Bytes::new());
    Body::new(body.map_frame(move |frame| {
        let bytes = match frame.into_data() {
            Ok(bytes) => bytes,
            Err(trailers) => return trailers,
        };
        drop(std::mem::take(&mut last));
        match account.charge(bytes.len()) {
            Ok(charge) => {
                last = Bytes::from_owner(Unsent { bytes, _place: Arc::clone(&place), _charge: charge });
                Frame::data(last.clone())
            }
            Err(refusal) => {
                let mut trailers = HeaderMap::new();
                // Only a status with details can fail to be written.
                let _ = refusal.add_header(&mut trailers);
                Frame::trailers(trailers)
            }
        }
    }))
}

/// Holds a call, of whichever service, to its client's limits, and names its caller.
pub async fn pass(
    routes: Routes,
    refusals: Arc<ApiRefusals>,
    mut request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let is_endless = ENDLESS.iter().any(|method| request.uri().path().ends_with(method));
    let peer = request.extensions().get::<Peer>().cloned();
    let slot = peer.as_ref().and_then(|peer| peer.slot.as_deref());
    let place = match slot {
        None => Ok(None),
        Some(ConnectionSlot { refusal: Some(refusal), .. }) => Err(refusal.clone()),
        Some(slot) if is_endless => slot.client.add_watcher().map(Some),
        Some(slot) => slot.client.add_call().await.map(Some),
    };
    let place = match place {
        Ok(place) => place,
        Err(refusal) => return Ok(refusal.into_http()),
    };
    if let Some(peer) = &peer {
        request.extensions_mut().insert(peer.clone().confirmed().await);
    }
    let answer = routes.oneshot(request).await?;
    // Tonic refuses a request for its size by itself, so only the answer shows that.
    let is_too_large =
        |it: Status| it.code() == Code::OutOfRange && it.message().contains("length too large");
    if Status::from_header_map(answer.headers()).is_some_and(is_too_large) {
        refusals.requests.fetch_add(1, Relaxed);
    }
    let Some((place, slot)) = place.zip(slot) else { return Ok(answer) };
    Ok(answer.map(|body| charged(body, place, Arc::clone(&slot.client.unread))))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    #[tokio::test]
    async fn a_call_does_not_wait_behind_another_clients_flood() {
        let mut clients = Clients::new(budget(Arc::default()), Arc::default());
        let (flood, other) = (clients.slot(1).unwrap(), clients.slot(2).unwrap());
        let served = Arc::new(AtomicU64::new(0));
        let call = |slot: &ConnectionSlot| {
            let (client, served) = (Arc::clone(&slot.client), Arc::clone(&served));
            tokio::spawn(async move {
                let _place = client.add_call().await.unwrap();
                served.fetch_add(1, Relaxed)
            })
        };
        (0..50).for_each(|_| drop(call(&flood)));
        assert!(call(&other).await.unwrap() <= 1);
    }

    #[test]
    fn all_clients_together_have_a_limit() {
        let mut clients = Clients::new(budget(Arc::default()), Arc::default());
        let mut slots: Vec<_> = (0..=ALL_CONNECTIONS).map(|key| clients.slot(key).unwrap()).collect();
        assert!(slots.pop().unwrap().refusal.unwrap().message().contains("1024 connections"));
        assert!(slots.pop().unwrap().refusal.is_none());
        assert!(clients.slot(0).unwrap().refusal.is_none());
    }
}

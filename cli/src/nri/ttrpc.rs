//! ttRPC over NRI's socket, which carries two channels in frames of its own.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use prost::Message;

/// The runtime calls the plug-in on this channel.
const PLUGIN_CHANNEL: u32 = 1;
/// The plug-in calls the runtime on this one.
const RUNTIME_CHANNEL: u32 = 2;
/// The runtime fails to read a frame that is longer than its buffer.
const MAX_SENT_FRAME: usize = 4096;
/// A message's length, its stream's number, its type and its flags.
const HEADER_BYTES: usize = 10;
/// ttRPC's own limit.
const MAX_MESSAGE: usize = 4 << 20;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;

#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes, tag = "3")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
    #[prost(bytes, tag = "2")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

/// One of the runtime's calls.
pub struct Call {
    stream: u32,
    pub method: String,
    pub payload: Vec<u8>,
}

pub struct Connection<S = UnixStream> {
    socket: S,
    /// What has come on each of the two channels, and is no whole message yet.
    unread: [Vec<u8>; 2],
}

impl<S: Read + Write> Connection<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, unread: Default::default() }
    }

    /// Makes the plug-in's only call. If the runtime refuses it, [`Self::next_call`] fails.
    pub fn call(&mut self, service: &str, method: &str, request: &impl Message) -> io::Result<()> {
        let request =
            Request { service: service.into(), method: method.into(), payload: request.encode_to_vec() };
        self.send(RUNTIME_CHANNEL, 1, REQUEST, &request)
    }

    /// There is no way to reply with an error, since the runtime would then refuse to create the container.
    pub fn reply(&mut self, call: &Call, payload: Vec<u8>) -> io::Result<()> {
        let response = Response { status: Some(Status::default()), payload };
        self.send(PLUGIN_CHANNEL, call.stream, RESPONSE, &response)
    }

    pub fn next_call(&mut self) -> io::Result<Call> {
        loop {
            if let Some((_, body)) = take_message(&mut self.unread[1])?
                && let Some(status) = Response::decode(&*body)?.status.filter(|status| status.code != 0)
            {
                return Err(io::Error::other(status.message));
            }
            if let Some((stream, body)) = take_message(&mut self.unread[0])? {
                let Request { method, payload, .. } = Request::decode(&*body)?;
                return Ok(Call { stream, method, payload });
            }
            self.read_frame()?;
        }
    }

    fn read_frame(&mut self) -> io::Result<()> {
        let mut header = [[0; 4]; 2];
        self.socket.read_exact(header.as_flattened_mut())?;
        let [channel, length] = header.map(|word| u32::from_be_bytes(word) as usize);
        let unread =
            self.unread.get_mut(channel.wrapping_sub(1)).filter(|it| it.len() + length <= 2 * MAX_MESSAGE);
        let unread = unread.ok_or(ErrorKind::InvalidData)?;
        let start = unread.len();
        unread.resize(start + length, 0);
        self.socket.read_exact(&mut unread[start..])
    }

    fn send(&mut self, channel: u32, stream: u32, kind: u8, message: &impl Message) -> io::Result<()> {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes();
        let body = message.encode_to_vec();
        let whole = [&length(&body)[..], &stream.to_be_bytes(), &[kind, 0], &body].concat();
        let frames = whole
            .chunks(MAX_SENT_FRAME)
            .map(|part| [&channel.to_be_bytes()[..], &length(part), part].concat());
        self.socket.write_all(&frames.collect::<Vec<_>>().concat())
    }
}

/// The first message with its stream's number, once it is whole.
fn take_message(unread: &mut Vec<u8>) -> io::Result<Option<(u32, Vec<u8>)>> {
    let Some(&[a, b, c, d, e, f, g, h, ..]) = unread.first_chunk::<HEADER_BYTES>() else { return Ok(None) };
    let (length, stream) = (u32::from_be_bytes([a, b, c, d]) as usize, u32::from_be_bytes([e, f, g, h]));
    if length > MAX_MESSAGE {
        return Err(ErrorKind::InvalidData.into());
    }
    let end = HEADER_BYTES + length;
    Ok((unread.len() >= end).then(|| (stream, unread.drain(..end).skip(HEADER_BYTES).collect())))
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_call_arrives_whole_in_any_number_of_frames(length in 0..20_000_usize) {
            let (mut connection, payload) = (Connection::new(VecDeque::new()), vec![7; length]);
            let request = Request { method: "Configure".into(), payload: payload.clone(), ..Request::default() };
            connection.send(RUNTIME_CHANNEL, 1, RESPONSE, &Response::default())?;
            connection.send(PLUGIN_CHANNEL, 5, REQUEST, &request)?;
            let call = connection.next_call()?;
            prop_assert_eq!((call.stream, &*call.method, call.payload), (5, "Configure", payload));
        }
    }

    #[test]
    fn fuzz_nri_frames() {
        gputally_fuzz::explore(3000, |input| {
            let mut connection = Connection::new(VecDeque::new());
            let (damage, payload) = input.split_at(input.len().min(9));
            let request = Request { payload: payload.into(), ..Request::default() };
            connection.send(RUNTIME_CHANNEL, 1, RESPONSE, &Response::default()).unwrap();
            connection.send(PLUGIN_CHANNEL, 1, REQUEST, &request).unwrap();
            for &[is_used, place, byte] in damage.as_chunks().0 {
                if let Some(old) =
                    connection.socket.get_mut(usize::from(place % 48)).filter(|_| is_used < 128)
                {
                    *old = byte;
                }
            }
            let frames = connection.socket.len() / HEADER_BYTES;
            let calls = std::iter::from_fn(|| connection.next_call().ok()).take(frames + 1);
            let decoded =
                calls.map(|call| super::super::messages::CreateContainerRequest::decode(&*call.payload));
            assert!(decoded.count() <= frames, "damaged frames must end in an error");
            assert!(connection.unread.iter().all(|bytes| bytes.len() <= 2 * MAX_MESSAGE));
        });
    }
}

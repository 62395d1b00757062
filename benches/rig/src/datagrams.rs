//! Sockets, batches and waiting, as the load, the backend and the relay all need them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::SockRef;

use crate::udp::{Addressing, Datagram, Message, Receiver, Sender};

/// As much as the subjects ask for, so that the rig's sockets are not the first to drop.
const RECEIVE_BUFFER: usize = 4 << 20;
/// More than the load's EDNS size, which Consul may overshoot.
const LARGEST_DATAGRAM: usize = 1500;

pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER)?;
    Ok(socket)
}

pub fn connect(source: Ipv4Addr, server: SocketAddr) -> io::Result<UdpSocket> {
    let socket = bind((source, 0).into())?;
    socket.connect(server)?;
    Ok(socket)
}

pub fn addressed_to(peer: SocketAddr) -> Addressing {
    Addressing::Reply {
        peer,
        local: Ipv4Addr::UNSPECIFIED.into(),
    }
}

pub struct Inbox(Receiver);

impl Inbox {
    pub fn new() -> Self {
        Self(Receiver::new(LARGEST_DATAGRAM))
    }

    /// One batch, which may be empty.
    pub fn receive(
        &mut self,
        socket: &UdpSocket,
    ) -> io::Result<impl Iterator<Item = Datagram<'_>>> {
        match self.0.receive(socket.as_fd()) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(self.0.datagrams()),
        }
    }
}

#[derive(Default)]
pub struct Outbox {
    sender: Sender,
    bytes: Vec<u8>,
    messages: Vec<(Range<usize>, Addressing, Option<u16>)>,
}

impl Outbox {
    pub fn push(&mut self, message: &[u8], addressing: Addressing) {
        self.push_segments(message, addressing, None);
    }

    /// With a size, the kernel cuts `message` into datagrams.
    pub fn push_segments(
        &mut self,
        message: &[u8],
        addressing: Addressing,
        segment_size: Option<u16>,
    ) {
        let start = self.bytes.len();
        self.bytes.extend(message);
        self.messages
            .push((start..self.bytes.len(), addressing, segment_size));
    }

    /// Sends and forgets what was pushed. An error here would be the rig's loss, not the subject's.
    pub fn send(&mut self, socket: &UdpSocket) -> io::Result<()> {
        let mut result = Ok(());
        let messages = self.messages.drain(..);
        let messages = messages.map(|(range, addressing, segment_size)| Message {
            bytes: &self.bytes[range],
            addressing,
            segment_size,
        });
        self.sender
            .send(socket.as_fd(), messages, |_, error| result = Err(error));
        self.bytes.clear();
        result
    }
}

pub struct Poller<'a>(Vec<PollFd<'a>>);

impl<'a> Poller<'a> {
    pub fn new(sockets: &'a [impl AsFd]) -> Self {
        Self(
            sockets
                .iter()
                .map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN))
                .collect(),
        )
    }

    /// Sleeps until a socket can be read, and returns the positions of those that can.
    pub fn wait(&mut self, timeout: Option<Duration>) -> nix::Result<impl Iterator<Item = usize>> {
        loop {
            match ppoll(&mut self.0, timeout.map(Into::into), None) {
                Ok(_) => break,
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(self
            .0
            .iter()
            .enumerate()
            .filter(|(_, socket)| socket.any() == Some(true))
            .map(|(index, _)| index))
    }
}

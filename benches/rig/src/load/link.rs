//! One client socket of the load, and the ways to move messages over it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};

use crate::datagrams::{self, Inbox, Outbox};
use crate::dns;
use crate::udp::Addressing;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    /// UDP that the kernel cuts into datagrams: cheap enough for one core to overload another.
    SegmentedUdp,
    Tcp,
}

pub enum Link {
    Udp(UdpSocket),
    SegmentedUdp(UdpSocket),
    Tcp(TcpStream),
}

/// Buffers that all links share.
pub struct Buffers {
    inbox: Inbox,
    outbox: Outbox,
    bytes: Vec<u8>,
}

impl Buffers {
    pub fn new() -> Self {
        Self {
            inbox: Inbox::new(),
            outbox: Outbox::default(),
            bytes: Vec::new(),
        }
    }
}

impl Link {
    pub fn open(transport: Transport, source: Ipv4Addr, server: SocketAddr) -> Result<Self> {
        Ok(match transport {
            Transport::Udp => Self::Udp(datagrams::connect(source, server)?),
            Transport::SegmentedUdp => Self::SegmentedUdp(datagrams::connect(source, server)?),
            Transport::Tcp => {
                let stream = TcpStream::connect(server)?;
                stream.set_nodelay(true)?;
                Self::Tcp(stream)
            }
        })
    }

    /// Sends `queries`, which lie end to end and are each `length` bytes long.
    pub fn send(&self, queries: &[u8], length: usize, buffers: &mut Buffers) -> Result<()> {
        match self {
            Self::Udp(socket) => {
                for query in queries.chunks(length) {
                    buffers.outbox.push(query, Addressing::Connected);
                }
                buffers.outbox.send(socket)?;
            }
            Self::SegmentedUdp(socket) => {
                buffers
                    .outbox
                    .push_segments(queries, Addressing::Connected, Some(length as u16));
                buffers.outbox.send(socket)?;
            }
            Self::Tcp(stream) => {
                buffers.bytes.clear();
                for query in queries.chunks(length) {
                    dns::write_frame(&mut buffers.bytes, |out| out.extend(query));
                }
                (&*stream).write_all(&buffers.bytes)?;
            }
        }
        Ok(())
    }

    /// Reads a link that is ready. `partial` keeps an incomplete TCP message between calls.
    pub fn receive(
        &self,
        partial: &mut Vec<u8>,
        buffers: &mut Buffers,
        mut each: impl FnMut(&[u8]),
    ) -> Result<()> {
        match self {
            Self::Udp(socket) | Self::SegmentedUdp(socket) => {
                let replies = buffers.inbox.receive(socket)?;
                replies.for_each(|reply| each(reply.bytes));
            }
            Self::Tcp(stream) => {
                buffers.bytes.resize(4096, 0);
                let length = (&*stream).read(&mut buffers.bytes)?;
                ensure!(length > 0, "the subject closed a busy TCP connection");
                partial.extend(&buffers.bytes[..length]);
                dns::take_frames(partial, each);
            }
        }
        Ok(())
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Udp(socket) | Self::SegmentedUdp(socket) => socket.as_fd(),
            Self::Tcp(stream) => stream.as_fd(),
        }
    }
}

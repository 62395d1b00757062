//! The instant backend: it answers every question at once, in batches, over UDP and TCP.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::Result;

use super::replay::Replay;
use crate::datagrams::{self, Inbox, Outbox, Poller};
use crate::dns;

/// The one name with a large answer.
pub const LARGE_NAME: &str = "large.service.consul";
/// They take 58 KB.
const LARGE_ADDRESSES: u16 = 3600;

pub enum Answers {
    /// One address for each name.
    Instant {
        ttl: u32,
    },
    Replayed(Replay),
}

impl Answers {
    fn write(&self, query: &[u8], over_tcp: bool, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Instant { .. } if query.get(dns::HEADER..)?.starts_with(b"\x05large") => {
                dns::write_large_reply(query, over_tcp.then_some(LARGE_ADDRESSES), out)
            }
            Self::Instant { ttl } => dns::write_reply(query, *ttl, out),
            Self::Replayed(replay) => replay.write_reply(query, over_tcp, out),
        }
    }
}

pub fn serve(addresses: &[SocketAddr], answers: Answers) -> Result<()> {
    let answers = Arc::new(answers);
    let mut sockets = Vec::new();
    for &address in addresses {
        let (listener, answers) = (TcpListener::bind(address)?, answers.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answers = answers.clone();
                thread::spawn(move || serve_connection(stream, &answers));
            }
        });
        sockets.push(datagrams::bind(address)?);
    }

    let (mut inbox, mut outbox) = (Inbox::new(), Outbox::default());
    let mut poller = Poller::new(&sockets);
    let mut reply = Vec::new();
    loop {
        for index in poller.wait(None)? {
            for query in inbox.receive(&sockets[index])? {
                reply.clear();
                if answers.write(query.bytes, false, &mut reply).is_some() {
                    outbox.push(&reply, datagrams::addressed_to(query.peer));
                }
            }
            outbox.send(&sockets[index])?;
        }
    }
}

fn serve_connection(mut stream: TcpStream, answers: &Answers) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut queries, mut replies) = (Vec::new(), Vec::new());
    let mut chunk = [0; 16384];
    while let length @ 1.. = stream.read(&mut chunk)? {
        queries.extend(&chunk[..length]);
        dns::take_frames(&mut queries, |query| {
            dns::write_frame(&mut replies, |out| _ = answers.write(query, true, out));
        });
        stream.write_all(&replies)?;
        replies.clear();
    }
    Ok(())
}

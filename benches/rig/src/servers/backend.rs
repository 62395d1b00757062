//! The instant backend: it answers every question at once, in batches, over UDP and TCP.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use anyhow::Result;

use crate::datagrams::{self, Inbox, Outbox, Poller};
use crate::dns;

pub fn serve(addresses: &[SocketAddr], ttl: u32) -> Result<()> {
    let mut sockets = Vec::new();
    for &address in addresses {
        let listener = TcpListener::bind(address)?;
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                thread::spawn(move || serve_connection(stream, ttl));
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
                if dns::write_reply(query.bytes, ttl, &mut reply).is_some() {
                    outbox.push(&reply, datagrams::route_to(query.peer));
                }
            }
            outbox.send(&sockets[index])?;
        }
    }
}

fn serve_connection(mut stream: TcpStream, ttl: u32) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut queries, mut replies) = (Vec::new(), Vec::new());
    let mut chunk = [0; 16384];
    while let length @ 1.. = stream.read(&mut chunk)? {
        queries.extend(&chunk[..length]);
        dns::take_frames(&mut queries, |query| {
            dns::write_frame(&mut replies, |out| _ = dns::write_reply(query, ttl, out));
        });
        stream.write_all(&replies)?;
        replies.clear();
    }
    Ok(())
}

//! The floor: a `recvmmsg`/`sendmmsg` relay that swaps ids and does nothing else.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;

use crate::datagrams::{self, Inbox, Outbox, Poller};
use crate::dns;
use crate::udp::Addressing;

const CLIENTS: usize = 0;
const BACKEND: usize = 1;

pub fn serve(listen: SocketAddr, backend: SocketAddr) -> Result<()> {
    let sockets = [
        datagrams::bind(listen)?,
        datagrams::connect(Ipv4Addr::LOCALHOST, backend)?,
    ];
    let (mut inbox, mut outbox) = (Inbox::new(), Outbox::default());
    let mut poller = Poller::new(&sockets);
    let mut askers = vec![(0, listen); 1 << 16];
    let mut next_id = 0_u16;
    loop {
        for side in poller.wait(None)? {
            for message in inbox.receive(&sockets[side])? {
                let Some(id) = dns::id(message.bytes) else {
                    continue;
                };
                let (new_id, addressing) = if side == CLIENTS {
                    next_id = next_id.wrapping_add(1);
                    askers[usize::from(next_id)] = (id, message.peer);
                    (next_id, Addressing::Connected)
                } else {
                    let (id, client) = askers[usize::from(id)];
                    (id, datagrams::addressed_to(client))
                };
                message.bytes[..2].copy_from_slice(&new_id.to_be_bytes());
                outbox.push(message.bytes, addressing);
            }
            outbox.send(&sockets[if side == CLIENTS { BACKEND } else { CLIENTS }])?;
        }
    }
}

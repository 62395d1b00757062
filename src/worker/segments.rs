//! Sends neighbouring datagrams of one length and one address as a single message, which passes the IP stack once.

use std::{io, ops::Range, os::fd::BorrowedFd};

use crate::{
    sys::udp::{Addressing, Message, Sender},
    wire::{MAX_UDP_SIZE, UNFRAGMENTED_UDP_SIZE},
};

/// The most datagrams that every supported kernel will cut one message into.
const MAX_SEGMENTS: usize = 64;

/// Where a datagram lies in the sender's bytes, and where it goes.
pub(super) struct OutgoingDatagram {
    pub range: Range<usize>,
    pub addressing: Addressing,
}

/// Datagrams that lie end to end.
struct DatagramRun {
    range: Range<usize>,
    addressing: Addressing,
    datagram_size: usize,
    count: usize,
}

impl DatagramRun {
    fn takes(&self, next: &OutgoingDatagram) -> bool {
        let size = next.range.len();
        let has_room = self.count < MAX_SEGMENTS && self.range.len() + size <= MAX_UDP_SIZE.into();
        // The kernel does not fragment a segment.
        let is_small = size <= UNFRAGMENTED_UDP_SIZE.into();
        next.range.start == self.range.end
            && size == self.datagram_size
            && next.addressing == self.addressing
            && is_small
            && has_room
    }

    fn message<'a>(&self, bytes: &'a [u8]) -> Message<'a> {
        let mut message = Message::single(&bytes[self.range.clone()], self.addressing);
        if self.count > 1 {
            message.segment_size = Some(self.datagram_size as u16);
        }
        message
    }

    fn single_messages<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = Message<'a>> {
        let datagrams = bytes[self.range.clone()].chunks(self.datagram_size);
        datagrams.map(|datagram| Message::single(datagram, self.addressing))
    }
}

#[derive(Default)]
pub(super) struct SegmentingSender {
    sender: Sender,
    runs: Vec<DatagramRun>,
    /// The device has no checksum offload, or the route is a tunnel.
    is_unsupported: bool,
}

impl SegmentingSender {
    /// Sends these parts of `bytes`. `failed` is called for each datagram that did not go.
    pub fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        bytes: &[u8],
        datagrams: impl Iterator<Item = OutgoingDatagram>,
        mut failed: impl FnMut(&io::Error),
    ) {
        self.group(datagrams);
        let mut refused = Vec::new();
        let messages = self.runs.iter().map(|run| run.message(bytes));
        self.sender.send(socket, messages, |index, error| {
            let run = &self.runs[index];
            match error.raw_os_error() {
                Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE) if run.count > 1 => {
                    refused.push(run)
                }
                _ => (0..run.count).for_each(|_| failed(&error)),
            }
        });
        for run in refused {
            let mut all_went = true;
            self.sender
                .send(socket, run.single_messages(bytes), |_, error| {
                    all_went = false;
                    failed(&error);
                });
            // Otherwise the address was at fault, as with a client's port 0.
            self.is_unsupported |= all_went;
        }
    }

    fn group(&mut self, datagrams: impl Iterator<Item = OutgoingDatagram>) {
        self.runs.clear();
        for datagram in datagrams {
            if !self.is_unsupported
                && let Some(run) = self.runs.last_mut()
                && run.takes(&datagram)
            {
                run.range.end = datagram.range.end;
                run.count += 1;
            } else {
                self.runs.push(DatagramRun {
                    datagram_size: datagram.range.len(),
                    range: datagram.range,
                    addressing: datagram.addressing,
                    count: 1,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{net::UdpSocket, os::fd::AsFd};

    use super::*;
    use crate::sys::udp;

    fn to(socket: &UdpSocket) -> Addressing {
        Addressing::Reply {
            peer: socket.local_addr().unwrap(),
            local: [127, 0, 0, 1].into(),
        }
    }

    /// Sends datagrams of these lengths, each filled with its position. Returns how many failed.
    fn send(
        sender: &mut SegmentingSender,
        socket: &UdpSocket,
        datagrams: &[(usize, Addressing)],
    ) -> usize {
        let (mut bytes, mut parts, mut failures) = (Vec::new(), Vec::new(), 0);
        for (index, &(length, addressing)) in datagrams.iter().enumerate() {
            parts.push(OutgoingDatagram {
                range: bytes.len()..bytes.len() + length,
                addressing,
            });
            bytes.resize(bytes.len() + length, index as u8);
        }
        sender.send(socket.as_fd(), &bytes, parts.into_iter(), |_| failures += 1);
        failures
    }

    /// The length and content of each datagram that is waiting.
    fn received(socket: &UdpSocket) -> Vec<(usize, u8)> {
        socket.set_nonblocking(true).unwrap();
        let mut buffer = [0; 4096];
        std::iter::from_fn(|| {
            socket
                .recv(&mut buffer)
                .ok()
                .map(|length| (length, buffer[length - 1]))
        })
        .collect()
    }

    fn sockets() -> [UdpSocket; 3] {
        [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap())
    }

    #[test]
    fn each_datagram_arrives_alone_and_at_its_own_peer() {
        let ([own, a, b], mut sender) = (sockets(), SegmentingSender::default());
        let datagrams = [
            (40, &a),
            (40, &a),
            (40, &b),
            (41, &b),
            (41, &b),
            (2000, &a),
            (2000, &a),
        ];
        assert_eq!(
            send(
                &mut sender,
                &own,
                &datagrams.map(|(length, peer)| (length, to(peer)))
            ),
            0
        );
        assert_eq!(
            sender.runs.iter().map(|run| run.count).collect::<Vec<_>>(),
            [2, 1, 2, 1, 1]
        );
        assert_eq!(received(&a), [(40, 0), (40, 1), (2000, 5), (2000, 6)]);
        assert_eq!(received(&b), [(40, 2), (41, 3), (41, 4)]);
    }

    #[test]
    fn a_message_stays_within_the_kernels_limits() {
        let ([own, a, _], mut sender) = (sockets(), SegmentingSender::default());
        for (length, counts) in [(12, [64, 6]), (1232, [53, 17])] {
            assert_eq!(send(&mut sender, &own, &[(length, to(&a)); 70]), 0);
            assert_eq!(
                sender.runs.iter().map(|run| run.count).collect::<Vec<_>>(),
                counts
            );
            assert!(!sender.is_unsupported);
        }
    }

    #[test]
    fn segments_that_the_kernel_refuses_go_singly_and_a_bad_peer_changes_nothing() {
        let ([own, a, _], mut sender) = (sockets(), SegmentingSender::default());
        let port_zero = Addressing::Reply {
            peer: ([127, 0, 0, 1], 0).into(),
            local: [127, 0, 0, 1].into(),
        };
        assert_eq!(send(&mut sender, &own, &[(40, port_zero); 3]), 3);
        assert!(!sender.is_unsupported);

        udp::omit_checksums(own.as_fd());
        assert_eq!(send(&mut sender, &own, &[(40, to(&a)); 2]), 0);
        assert_eq!(received(&a), [(40, 0), (40, 1)]);
        assert!(sender.is_unsupported);
    }
}

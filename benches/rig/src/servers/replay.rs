//! Real Consul's answers at the instant backend's speed: each kind of query is asked of Consul once.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;

use crate::dns;

/// Where a query holds the numbered label of the load's names.
const LABEL: Range<usize> = dns::HEADER + 1..dns::HEADER + 10;

struct Recording {
    over_tcp: bool,
    /// The query after its name: the type, and the OPT record with the buffer size.
    query_end: Vec<u8>,
    reply: Vec<u8>,
}

pub struct Replay {
    consul: SocketAddr,
    service: String,
    recordings: Mutex<Vec<Recording>>,
}

impl Replay {
    pub fn new(consul: SocketAddr, service: &str) -> Self {
        Self {
            consul,
            service: service.into(),
            recordings: Mutex::default(),
        }
    }

    /// Appends what Consul says for the service, under the query's own name. Probes get the instant answer.
    pub fn write_reply(&self, query: &[u8], over_tcp: bool, out: &mut Vec<u8>) -> Option<()> {
        if usize::from(*query.get(dns::HEADER)?) != LABEL.len() {
            return dns::write_reply(query, 0, out);
        }
        let name_end = dns::end_of_name(query, dns::HEADER)?;
        let query_end = query.get(name_end..)?;
        let mut recordings = self.recordings.lock().ok()?;
        let known = recordings
            .iter()
            .position(|known| known.over_tcp == over_tcp && known.query_end == query_end);
        if known.is_none() {
            let reply = match self.ask_consul(query, over_tcp) {
                Ok(reply) => reply,
                Err(error) => {
                    eprintln!("{error:#}");
                    return None;
                }
            };
            recordings.push(Recording {
                over_tcp,
                query_end: query_end.into(),
                reply,
            });
        }
        let reply = &recordings[known.unwrap_or(recordings.len() - 1)].reply;
        // The records point to the question for their name.
        for part in [
            &query[..2],
            &reply[2..dns::HEADER],
            &query[dns::HEADER..name_end],
            &reply[name_end..],
        ] {
            out.extend(part);
        }
        Some(())
    }

    fn ask_consul(&self, query: &[u8], over_tcp: bool) -> Result<Vec<u8>> {
        let mut query = query.to_vec();
        query[LABEL].copy_from_slice(self.service.as_bytes());
        let mut reply = vec![0; u16::MAX.into()];
        if over_tcp {
            let (mut stream, mut framed, mut length) =
                (TcpStream::connect(self.consul)?, Vec::new(), [0; 2]);
            dns::write_frame(&mut framed, |out| out.extend(&query));
            stream.write_all(&framed)?;
            stream.read_exact(&mut length)?;
            reply.truncate(u16::from_be_bytes(length).into());
            stream.read_exact(&mut reply)?;
        } else {
            let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
            socket.send_to(&query, self.consul)?;
            let length = socket.recv(&mut reply)?;
            reply.truncate(length);
        }
        Ok(reply)
    }
}

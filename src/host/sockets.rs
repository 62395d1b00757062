//! Who listens on a port, from `/proc`.

use std::{
    collections::HashMap,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Udp,
    Tcp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Udp, Self::Tcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
        }
    }

    /// The kernel's state for a socket that takes anyone's packets.
    fn listening_state(self) -> &'static str {
        match self {
            Self::Udp => "07",
            Self::Tcp => "0A",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub inode: u64,
    /// Datagrams lost to a full receive buffer.
    pub drops: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    /// The kernel keeps 15 bytes of it.
    pub name: String,
    pub pid: u32,
}

/// Every listening socket in this network namespace.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let mut all = Vec::new();
    for protocol in Protocol::ALL {
        for family in ["", "6"] {
            match fs::read_to_string(format!("/proc/self/net/{}{family}", protocol.name())) {
                Ok(table) => all.extend(table.lines().filter_map(|line| parse(protocol, line))),
                Err(error) if error.kind() == io::ErrorKind::NotFound && family == "6" => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(all)
}

/// The process behind each socket inode. Without root, only the caller's own processes are seen.
pub fn owners() -> HashMap<u64, Owner> {
    let mut owners = HashMap::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(pid) = process.file_name().to_string_lossy().parse() else { continue };
        let Ok(name) = fs::read(process.path().join("comm")) else { continue };
        let owner = Owner { name: String::from_utf8_lossy(&name).trim_end().to_owned(), pid };
        for descriptor in fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten() {
            let target = fs::read_link(descriptor.path()).unwrap_or_default();
            let inode = target.to_str().and_then(|link| link.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok());
            // systemd keeps copies of a service's sockets; the service is the better answer.
            if let Some(inode) = inode.filter(|inode| pid != 1 || !owners.contains_key(inode)) {
                owners.insert(inode, owner.clone());
            }
        }
    }
    owners
}

fn parse(protocol: Protocol, line: &str) -> Option<Listener> {
    let fields: Vec<_> = line.split_whitespace().collect();
    if *fields.get(3)? != protocol.listening_state() {
        return None;
    }
    let (ip, port) = fields[1].split_once(':')?;
    Some(Listener {
        protocol,
        address: SocketAddr::new(parse_ip(ip)?, u16::from_str_radix(port, 16).ok()?),
        inode: fields.get(9)?.parse().ok()?,
        drops: if protocol == Protocol::Udp { fields.last()?.parse().ok()? } else { 0 },
    })
}

/// The kernel prints each 32-bit word of an address as a number in host order.
fn parse_ip(hex: &str) -> Option<IpAddr> {
    let word = |at: usize| u32::from_str_radix(hex.get(at * 8..at * 8 + 8)?, 16).ok().map(u32::to_ne_bytes);
    if hex.len() == 8 {
        return Some(Ipv4Addr::from(word(0)?).into());
    }
    let octets: [u8; 16] = [word(0)?, word(1)?, word(2)?, word(3)?].concat().try_into().ok()?;
    Some(Ipv6Addr::from(octets).to_canonical())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};

    use super::*;

    #[test]
    fn finds_listeners_and_their_process_but_not_clients() {
        let udp = UdpSocket::bind("127.3.2.1:0").unwrap();
        let tcp = TcpListener::bind("127.3.2.1:0").unwrap();
        let client = UdpSocket::bind("127.3.2.1:0").unwrap();
        client.connect(udp.local_addr().unwrap()).unwrap();
        let all = listeners().unwrap();
        let find = |protocol, address| all.iter().find(|one| (one.protocol, one.address) == (protocol, address));
        let inode = find(Protocol::Udp, udp.local_addr().unwrap()).unwrap().inode;
        assert!(owners().contains_key(&inode));
        assert!(find(Protocol::Tcp, tcp.local_addr().unwrap()).is_some());
        assert!(find(Protocol::Udp, client.local_addr().unwrap()).is_none());
    }
}

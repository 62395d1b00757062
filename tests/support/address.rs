//! Addresses and ports that no other fixture holds, in this test process or another.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddr, UnixDatagram};

/// An abstract socket name has one holder at a time, and is freed however its holder ends.
fn claim(what: impl std::fmt::Display) -> Option<UnixDatagram> {
    let name = UnixAddr::from_abstract_name(format!("dnsgate-test/{what}")).unwrap();
    match UnixDatagram::bind_addr(&name) {
        Ok(socket) => Some(socket),
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => None,
        Err(error) => panic!("cannot reserve {what}: {error}"),
    }
}

/// An address in 127.64.0.0/10, with all its ports, reserved until dropped.
pub struct Loopback {
    pub ip: IpAddr,
    _claim: UnixDatagram,
}

impl Loopback {
    pub fn reserve() -> Self {
        loop {
            let ip = Ipv4Addr::new(
                127,
                rand::random_range(64..128),
                rand::random(),
                rand::random_range(1..255),
            );
            if let Some(_claim) = claim(ip) {
                let ip = ip.into();
                return Self { ip, _claim };
            }
        }
    }

    pub fn port(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }
}

/// A port on every address, for wildcard listeners and `::1`, reserved until dropped.
pub struct Port {
    pub number: u16,
    _claim: UnixDatagram,
}

impl Port {
    pub fn reserve() -> Self {
        loop {
            // Above the fixtures' fixed ports and below the kernel's ephemeral range.
            let number = rand::random_range(20_000..32_000);
            let Some(_claim) = claim(number) else {
                continue;
            };
            let any = (Ipv4Addr::UNSPECIFIED, number);
            if UdpSocket::bind(any).is_ok() && TcpListener::bind(any).is_ok() {
                return Self { number, _claim };
            }
        }
    }
}

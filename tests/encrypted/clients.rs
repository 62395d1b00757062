//! The clients that ask: a bare socket, TLS of our own, kdig and curl.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;

use hickory_server::net::tls::default_provider;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use socket2::{Domain, Socket, Type};

use super::*;

pub const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

pub fn connect(source: IpAddr, gateway: &Gateway, port: u16) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(source, 0).into()).unwrap();
    socket
        .connect(&SocketAddr::new(gateway.addr.ip(), port).into())
        .unwrap();
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    socket.into()
}

pub fn wait_closed(stream: &mut TcpStream) {
    let end = io::copy(stream, &mut io::sink()).map_err(|error| error.kind());
    assert!(
        matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)),
        "still open: {end:?}"
    );
}

/// A DNS over TLS connection that trusts only what is now in the gateway's `cert.pem`.
pub struct Tls(pub StreamOwned<ClientConnection, TcpStream>);

impl Tls {
    pub fn open(gateway: &Gateway) -> Self {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_file(certificate(gateway)).unwrap())
            .unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
        let config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let connection = ClientConnection::new(
            config.with_no_client_auth().into(),
            HOST.try_into().unwrap(),
        );
        Self(StreamOwned::new(
            connection.unwrap(),
            connect(LOOPBACK, gateway, TLS_PORT),
        ))
    }

    pub fn send(&mut self, names: &[impl AsRef<str>]) {
        let queries = names
            .iter()
            .map(|name| query(name.as_ref(), RecordType::A).to_vec().unwrap());
        self.0
            .write_all(&queries.flat_map(|query| frame(&query)).collect::<Vec<_>>())
            .unwrap();
    }

    pub fn receive(&mut self) -> Reply {
        Reply::decode(read_frame(&mut self.0).unwrap()).unwrap()
    }

    #[track_caller]
    pub fn assert_resolves(&mut self) {
        self.send(&[WEB]);
        assert_eq!(self.receive().addresses(), [address_of(WEB)]);
    }
}

pub fn kdig(gateway: &Gateway, mode: &str, arguments: &[&str]) -> String {
    let port = if mode == "+tls" { TLS_PORT } else { HTTPS_PORT };
    run_ok(
        command(&[], "kdig")
            .args([
                &format!("@{}", gateway.addr.ip()),
                "-p",
                &port.to_string(),
                mode,
                "+timeout=20",
                "+retry=0",
            ])
            .args([
                format!("+tls-ca={}", certificate(gateway).display()),
                format!("+tls-hostname={HOST}"),
            ])
            .args(arguments),
    )
}

/// One line for each of `paths`, with the status, and then the last body. They share one connection.
pub fn curl(gateway: &Gateway, arguments: &[&str], paths: &[&str]) -> (String, Vec<u8>) {
    let mut curl = command(&[], "curl");
    curl.args([
        "-q",
        "-sS",
        "--http2",
        "--noproxy",
        "*",
        "--max-time",
        "30",
        "--cacert",
        "cert.pem",
    ])
    .args([
        "--resolve",
        &format!("{HOST}:{HTTPS_PORT}:{}", gateway.addr.ip()),
    ])
    .args([
        "--write-out",
        "%{http_code} %{content_type} %{num_connects}\n",
    ])
    .args(arguments)
    .current_dir(gateway.dir());
    for path in paths {
        curl.args([
            "--output",
            "body",
            &format!("https://{HOST}:{HTTPS_PORT}{path}"),
        ]);
    }
    (
        run_ok(&mut curl),
        fs::read(gateway.dir().join("body")).unwrap(),
    )
}

//! DNS over TLS and over HTTPS, against kdig, curl and a TLS client of our own.

#[path = "../support/mod.rs"]
mod support;

mod answers;
mod certificates;
mod clients;
mod connections;
mod https;
mod stopping;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clients::*;
use support::*;

const HOST: &str = "dns.test";
const WEB: &str = "web.service.consul";
const TLS_PORT: u16 = 18_853;
const HTTPS_PORT: u16 = 18_443;
const ECDSA: &[&str] = &["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"];

/// Writes a self-signed `cert.pem` and its `key.pem`.
fn certify(dir: &Path, key_kind: &[&str]) {
    run_ok(
        command(&[], "openssl")
            .args([
                "req", "-x509", "-nodes", "-days", "2", "-keyout", "key.pem", "-out", "cert.pem",
            ])
            .args([
                "-subj",
                &format!("/CN={HOST}"),
                "-addext",
                &format!("subjectAltName=DNS:{HOST}"),
            ])
            .args(["-addext", "basicConstraints=critical,CA:FALSE"])
            .args(key_kind)
            .current_dir(dir),
    );
}

/// Keys at the start of `settings` belong to `[encrypted]`.
fn config(backend: SocketAddr, settings: &str) -> String {
    format!(
        "{}deadline = \"20s\"\n[encrypted]\ntls_listen = [\"{{ip}}:{TLS_PORT}\"]\nhttps_listen = [\"{{ip}}:{HTTPS_PORT}\"]\n\
         cert_file = \"{{dir}}/cert.pem\"\nkey_file = \"{{dir}}/key.pem\"\n{settings}",
        zone("consul", &[backend])
    )
}

fn start(backend: SocketAddr, settings: &str) -> Gateway {
    let mut gateway = Gateway::new(&config(backend, settings));
    certify(gateway.dir(), ECDSA);
    gateway.spawn();
    gateway.wait_ready();
    gateway
}

fn certificate(gateway: &Gateway) -> PathBuf {
    gateway.dir().join("cert.pem")
}

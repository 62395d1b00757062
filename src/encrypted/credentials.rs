//! The certificate and key of the encrypted listeners, and what to tell the operator when they cannot be used.

use std::{io::ErrorKind, path::Path, sync::Arc};

use anyhow::{Context, anyhow, bail};
use hickory_server::{net::tls::default_provider, server::default_tls_server_config};
use rustls::{
    ServerConfig,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::{config::EncryptedConfig, engine::Transport, text::read_file};

/// Stands in for the parser's own errors, which can quote part of a key.
const DAMAGED: &str = "the PEM text is damaged or cut short";

/// A certificate chain and its key, known to belong together.
pub struct Credentials {
    tls: Arc<ServerConfig>,
    https: Arc<ServerConfig>,
}

impl Credentials {
    /// `None` when there is no encrypted listener.
    pub fn load(config: &EncryptedConfig) -> anyhow::Result<Option<Self>> {
        if !config.has_listeners() {
            return Ok(None);
        }
        let (Some(cert_file), Some(key_file)) = (&config.cert_file, &config.key_file) else {
            bail!("an encrypted listener needs both encrypted.cert_file and encrypted.key_file");
        };
        let cert_setting = format!("encrypted.cert_file = {cert_file:?}");
        let key_setting = format!("encrypted.key_file = {key_file:?}");
        let chain = read_chain(cert_file).context(cert_setting.clone())?;
        let key = read_key(key_file).context(key_setting.clone())?;
        let pair = CertifiedKey::from_der(chain, key, &default_provider());
        let pair = pair.map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => anyhow!(
                "{key_setting} is not the key of the first certificate in {cert_setting}; \
                 use the matching key, and put the server's own certificate first"
            ),
            rustls::Error::InvalidCertificate(_) => anyhow!("{cert_setting}: not an X.509 v3 certificate ({error})"),
            _ => anyhow!("{key_setting}: {error}; use RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519"),
        })?;
        let resolver = Arc::new(SingleCertAndKey::from(pair));
        let mut https = default_tls_server_config(b"h2", resolver.clone())?;
        // An older client then gets an HTTP error that says what is wrong, which a TLS alert cannot.
        https
            .alpn_protocols
            .extend([b"http/1.1".to_vec(), b"http/1.0".to_vec()]);
        Ok(Some(Self {
            tls: default_tls_server_config(b"dot", resolver)?.into(),
            https: https.into(),
        }))
    }

    /// Stands in until the files can be read. Every handshake fails.
    pub fn missing() -> anyhow::Result<Self> {
        let no_certificate = Arc::new(rustls::server::ResolvesServerCertUsingSni::new());
        let config: Arc<_> = default_tls_server_config(b"dot", no_certificate)?.into();
        Ok(Self {
            tls: config.clone(),
            https: config,
        })
    }

    pub(super) fn server_config(&self, transport: Transport) -> Arc<ServerConfig> {
        if transport == Transport::Https {
            self.https.clone()
        } else {
            self.tls.clone()
        }
    }
}

fn read_chain(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let text = read_pem(path)?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| anyhow!(DAMAGED))?;
    if chain.is_empty() {
        bail!("it holds no certificate; expected PEM, starting with -----BEGIN CERTIFICATE-----");
    }
    Ok(chain)
}

fn read_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    let text = read_pem(path)?;
    if text.contains("ENCRYPTED PRIVATE KEY-----") || text.contains("Proc-Type: 4,ENCRYPTED") {
        bail!("the key has a passphrase; remove it with `openssl pkey -in OLD -out NEW`");
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => {
            anyhow!(
                "it holds no private key; expected PEM, starting with -----BEGIN PRIVATE KEY-----"
            )
        }
        _ => anyhow!(DAMAGED),
    })
}

fn read_pem(path: &Path) -> anyhow::Result<String> {
    read_file(path).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => anyhow!("{error}; convert DER or PKCS #12 to PEM"),
        _ => anyhow!(error).context("cannot read it"),
    })
}

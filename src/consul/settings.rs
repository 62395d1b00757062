//! How to reach Consul: the `[zones.consul]` keys, then the `CONSUL_*` variables.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    path::PathBuf,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::{Certificate, Identity, header::HeaderValue};
use url::{Host, Url};

use crate::{
    config::{ConsulConfig, is_pasted_secret},
    text::read_file,
};

/// Looks a variable up in the environment.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn environment(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The files and folders that [`Settings::read`] may read.
pub fn credential_paths(config: &ConsulConfig) -> Vec<PathBuf> {
    let files = Credential::ALL.map(|credential| credential.file(config, &environment));
    let mut paths: Vec<_> = files.into_iter().flatten().map(|file| file.path).collect();
    if let Some(folder) = environment("CONSUL_CAPATH") {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        paths.extend(entries.map(|entry| entry.path()));
        paths.push(folder.into());
    }
    paths
}

#[derive(Clone)]
pub struct Settings {
    /// For a Unix socket, `http://localhost:8500`: the scheme and port of the other agents.
    pub url: Url,
    pub socket: Option<PathBuf>,
    pub token: Option<HeaderValue>,
    pub basic_auth: Option<(String, Option<String>)>,
    /// Present for `https`.
    pub tls: Option<Tls>,
    /// The zone has no `[zones.consul]`.
    pub is_implied: bool,
    /// Why no request can be made, such as a token file that is missing.
    pub fault: Option<String>,
}

#[derive(Clone)]
pub struct Tls {
    /// Empty means the system's.
    pub authorities: Vec<Certificate>,
    pub identity: Option<Identity>,
    pub files: CertificateFiles,
    pub server_name: Option<String>,
    pub verify: bool,
    /// A hash of all the above, since certificates cannot be compared. Connections are reused while it stays the same.
    pub digest: u64,
}

/// Where the certificates were read from.
#[derive(Clone, Default)]
pub struct CertificateFiles {
    pub authorities: Vec<PathBuf>,
    pub own: Option<PathBuf>,
}

/// A file and the key or variable that named it.
struct NamedFile {
    setting: String,
    path: PathBuf,
}

#[derive(Clone, Copy)]
enum Credential {
    Token,
    Authority,
    Certificate,
    Key,
}

impl Credential {
    const ALL: [Self; 4] = [Self::Token, Self::Authority, Self::Certificate, Self::Key];

    fn file(self, config: &ConsulConfig, variables: Variables) -> Option<NamedFile> {
        let (key, value, variable) = match self {
            Self::Token => ("token_file", &config.token_file, "CONSUL_HTTP_TOKEN_FILE"),
            Self::Authority => ("ca_file", &config.ca_file, "CONSUL_CACERT"),
            Self::Certificate => ("cert_file", &config.cert_file, "CONSUL_CLIENT_CERT"),
            Self::Key => ("key_file", &config.key_file, "CONSUL_CLIENT_KEY"),
        };
        match value {
            Some(path) => Some(NamedFile {
                setting: format!("zones.consul.{key}"),
                path: path.clone(),
            }),
            None => variables(variable).map(|path| NamedFile {
                setting: variable.into(),
                path: path.into(),
            }),
        }
    }
}

impl NamedFile {
    fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        ensure!(
            !is_pasted_secret(&self.path),
            "{} looks like the secret itself; put that in a file, and give the file's path",
            self.setting
        );
        let parsed = read_file(&self.path)
            .map_err(Into::into)
            .and_then(|text| parse(&text));
        parsed.with_context(|| format!("cannot use {} ({})", self.path.display(), self.setting))
    }
}

impl Settings {
    /// Whether the credentials go in the clear, on the understanding that they do not leave this host.
    pub fn is_for_this_host_only(&self) -> bool {
        let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
        self.tls.is_none()
            && match self.url.host() {
                Some(Host::Ipv4(ip)) => is_local(ip.into()),
                Some(Host::Ipv6(ip)) => is_local(ip.to_canonical()),
                // A Unix socket's URL names it too.
                Some(Host::Domain(name)) => name.trim_end_matches('.') == "localhost",
                None => true,
            }
    }

    pub fn without_credentials(&self) -> Self {
        Self {
            token: None,
            basic_auth: None,
            ..self.clone()
        }
    }

    pub fn read(config: &ConsulConfig, variables: Variables) -> Result<Self> {
        let (mut url, setting) = match &config.http {
            Some(url) => (url.clone(), "zones.consul.http"),
            None => (url_from(variables)?, "CONSUL_HTTP_ADDR"),
        };
        let mut socket = None;
        if url.scheme() == "unix" {
            socket = Some(PathBuf::from(url.path()));
            url = "http://localhost:8500".parse()?;
        }
        ensure!(
            matches!(url.scheme(), "http" | "https"),
            "{setting} must start with http://, https:// or unix://"
        );
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "{setting} holds a user name or password; put them in CONSUL_HTTP_AUTH"
        );
        let basic_auth = variables("CONSUL_HTTP_AUTH").map(|text| match text.split_once(':') {
            Some((user, password)) => (user.to_owned(), Some(password.to_owned())),
            None => (text, None),
        });
        let tls = match url.scheme() {
            "https" => Some(Tls::read(config, variables)?),
            _ => None,
        };
        Ok(Self {
            url,
            socket,
            token: token(config, variables)?,
            basic_auth,
            tls,
            is_implied: config.is_implied,
            fault: None,
        })
    }

    /// Stands in for settings that cannot be read.
    pub fn unusable(config: &ConsulConfig, fault: String) -> Self {
        let written = config.http.clone().or_else(|| url_from(&environment).ok());
        let url = match written {
            Some(url) if url.has_host() && !url.authority().contains('@') => url,
            _ => url_from(&|_| None).expect("the default address is valid"),
        };
        Self {
            url,
            socket: None,
            token: None,
            basic_auth: None,
            tls: None,
            is_implied: config.is_implied,
            fault: Some(fault),
        }
    }
}

fn url_from(variables: Variables) -> Result<Url> {
    let mut address = variables("CONSUL_HTTP_ADDR").unwrap_or_else(|| "127.0.0.1:8500".into());
    if !address.contains("://") {
        address.insert_str(0, "http://");
    }
    if flag("CONSUL_HTTP_SSL", variables)? == Some(true) {
        address = address.replacen("http://", "https://", 1);
    }
    address
        .parse()
        .context("CONSUL_HTTP_ADDR is not host:port or a URL")
}

fn flag(name: &str, variables: Variables) -> Result<Option<bool>> {
    let parse = |text: String| match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => bail!("{name} is {text:?}; use true or false"),
    };
    variables(name).map(parse).transpose()
}

fn token(config: &ConsulConfig, variables: Variables) -> Result<Option<HeaderValue>> {
    match Credential::Token.file(config, variables) {
        Some(file) => file.parse(parse_token).map(Some),
        None => variables("CONSUL_HTTP_TOKEN")
            .map(|text| parse_token(&text))
            .transpose()
            .context("cannot use CONSUL_HTTP_TOKEN"),
    }
}

/// Consul would reject each of these forms, and say only "ACL not found".
fn parse_token(text: &str) -> Result<HeaderValue> {
    /// What jq, Python, and Go's and Ansible's templates write for a value that is not there.
    const PLACEHOLDERS: [&str; 5] = ["null", "none", "nil", "<nil>", "undefined"];
    let text = text.trim();
    ensure!(!text.is_empty(), "it is empty");
    let mistake = match text {
        _ if text.starts_with(['{', '[']) => "holds JSON or a template",
        _ if text.starts_with('$') => "holds a variable that was not expanded",
        // Base64 may end in its padding.
        _ if text.trim_end_matches('=').contains('=') => "has the form KEY=value",
        _ if text.contains(['"', '\'', '`']) => "has quotes",
        _ if PLACEHOLDERS.contains(&&*text.to_ascii_lowercase()) => {
            "holds a word such as null, which a script writes when it finds no token"
        }
        _ if !text.chars().all(|c| c.is_ascii_graphic()) => {
            "has spaces, several lines or special characters"
        }
        _ => {
            let mut value = HeaderValue::from_str(text)?;
            value.set_sensitive(true);
            return Ok(value);
        }
    };
    bail!("it must hold the token's SecretID and nothing else, but {mistake}")
}

impl Tls {
    fn read(config: &ConsulConfig, variables: Variables) -> Result<Self> {
        let server_name = config
            .tls_server_name
            .clone()
            .or_else(|| variables("CONSUL_TLS_SERVER_NAME"));
        if let Some(name) = &server_name {
            ensure!(
                matches!(Host::parse(name), Ok(Host::Domain(_))),
                "zones.consul.tls_server_name (or CONSUL_TLS_SERVER_NAME) is {name:?}; use a name like \"server.dc1.consul\""
            );
        }
        let mut digest = DefaultHasher::new();
        let (mut authorities, mut files) = (Vec::new(), CertificateFiles::default());
        for file in authority_files(config, variables)? {
            authorities.extend(file.parse(|pem| certificates(pem, &mut digest))?);
            files.authorities.push(file.path);
        }
        let own = Credential::Certificate.file(config, variables);
        files.own = own.as_ref().map(|file| file.path.clone());
        let identity = identity(own, config, variables, &mut digest)?;
        let verify = flag("CONSUL_HTTP_SSL_VERIFY", variables)?.unwrap_or(true);
        (&server_name, verify, authorities.len()).hash(&mut digest);
        Ok(Self {
            authorities,
            identity,
            files,
            server_name,
            verify,
            digest: digest.finish(),
        })
    }
}

fn certificates(pem: &str, digest: &mut impl Hasher) -> Result<Vec<Certificate>> {
    pem.hash(digest);
    match Certificate::from_pem_bundle(pem.as_bytes()) {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => bail!("it holds no PEM certificate"),
    }
}

fn authority_files(config: &ConsulConfig, variables: Variables) -> Result<Vec<NamedFile>> {
    if let Some(file) = Credential::Authority.file(config, variables) {
        return Ok(vec![file]);
    }
    let Some(folder) = variables("CONSUL_CAPATH") else {
        return Ok(Vec::new());
    };
    let mut found = Vec::new();
    for entry in
        fs::read_dir(&folder).with_context(|| format!("cannot list {folder} (CONSUL_CAPATH)"))?
    {
        let file = NamedFile {
            setting: "CONSUL_CAPATH".into(),
            path: entry?.path(),
        };
        if file.path.is_file() {
            found.push(file);
        }
    }
    ensure!(
        !found.is_empty(),
        "{folder} (CONSUL_CAPATH) holds no certificate"
    );
    Ok(found)
}

fn identity(
    certificate: Option<NamedFile>,
    config: &ConsulConfig,
    variables: Variables,
    digest: &mut impl Hasher,
) -> Result<Option<Identity>> {
    let key = Credential::Key.file(config, variables);
    match (certificate, key) {
        (None, None) => Ok(None),
        (Some(certificate), Some(key)) => {
            let chain = certificate.parse(|pem| {
                certificates(pem, digest)?;
                Ok(pem.to_owned())
            })?;
            let identity = key.parse(|pem| {
                pem.hash(digest);
                Identity::from_pem(format!("{chain}\n{pem}").as_bytes())
                    .map_err(|_| anyhow!("it holds no unencrypted PEM private key"))
            })?;
            Ok(Some(identity))
        }
        (Some(only), None) => bail!(
            "{} needs zones.consul.key_file or CONSUL_CLIENT_KEY",
            only.setting
        ),
        (None, Some(only)) => bail!(
            "{} needs zones.consul.cert_file or CONSUL_CLIENT_CERT",
            only.setting
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(config: &ConsulConfig, variables: &[(&str, &str)]) -> Result<Settings, String> {
        let lookup = |name: &str| {
            variables
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        };
        Settings::read(config, &lookup).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn the_address_takes_each_of_consuls_forms() {
        let url = |variables: &[(&str, &str)]| {
            read(&ConsulConfig::default(), variables)
                .unwrap()
                .url
                .to_string()
        };
        assert_eq!(url(&[]), "http://127.0.0.1:8500/");
        assert_eq!(
            url(&[
                ("CONSUL_HTTP_ADDR", "agent:8501"),
                ("CONSUL_HTTP_SSL", "TRUE")
            ]),
            "https://agent:8501/"
        );
        assert_eq!(
            url(&[
                ("CONSUL_HTTP_ADDR", "https://[::1]:1"),
                ("CONSUL_HTTP_SSL", "0")
            ]),
            "https://[::1]:1/"
        );
        let unix = read(
            &ConsulConfig::default(),
            &[("CONSUL_HTTP_ADDR", "unix:///run/consul.sock")],
        )
        .unwrap();
        assert_eq!(unix.socket.unwrap(), PathBuf::from("/run/consul.sock"));
    }

    #[test]
    fn keys_beat_variables_and_a_token_file_may_have_a_bom_and_crlf() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}from-file\r\n").unwrap();
        let config = ConsulConfig {
            http: "http://127.0.0.2:1".parse().ok(),
            token_file: Some(file.path().into()),
            ..ConsulConfig::default()
        };
        let settings = read(
            &config,
            &[
                ("CONSUL_HTTP_ADDR", "other:2"),
                ("CONSUL_HTTP_TOKEN", "other"),
            ],
        )
        .unwrap();
        assert_eq!(settings.url.as_str(), "http://127.0.0.2:1/");
        assert_eq!(settings.token.unwrap(), "from-file");
    }

    #[test]
    fn errors_name_the_setting_and_never_the_secret() {
        for (variable, value, expected) in [
            (
                "CONSUL_HTTP_TOKEN",
                "SecretID: hunter2",
                "CONSUL_HTTP_TOKEN: it must hold the token's SecretID",
            ),
            (
                "CONSUL_HTTP_TOKEN_FILE",
                "/dev/null",
                "/dev/null (CONSUL_HTTP_TOKEN_FILE): it is empty",
            ),
            (
                "CONSUL_HTTP_ADDR",
                "https://me:hunter2@agent",
                "put them in CONSUL_HTTP_AUTH",
            ),
            (
                "CONSUL_HTTP_ADDR",
                "ftp://agent",
                "CONSUL_HTTP_ADDR must start with",
            ),
            (
                "CONSUL_HTTP_SSL_VERIFY",
                "maybe",
                "CONSUL_HTTP_SSL_VERIFY is \"maybe\"",
            ),
            (
                "CONSUL_CACERT",
                "/dev/null",
                "(CONSUL_CACERT): it holds no PEM certificate",
            ),
            (
                "CONSUL_CLIENT_KEY",
                "/dev/null",
                "CONSUL_CLIENT_KEY needs zones.consul.cert_file",
            ),
            ("CONSUL_TLS_SERVER_NAME", "a b", "use a name like"),
        ] {
            let error = read(
                &ConsulConfig::default(),
                &[(variable, value), ("CONSUL_HTTP_SSL", "1")],
            )
            .err()
            .unwrap();
            assert!(
                error.contains(expected) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}

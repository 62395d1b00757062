//! A mock of what a booting VM asks of Google: metadata, secrets, storage, logging and the instance list.
//! It listens on the loopback device of the test's own network namespace.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::operator::PROJECT;
use crate::support::{ConsulCa, command, run_ok};

pub const ADDRESS: &str = "192.0.2.1";
pub const HOSTS: [&str; 6] = [
    "logging.googleapis.com",
    "secretmanager.googleapis.com",
    "storage.googleapis.com",
    "compute.googleapis.com",
    "www.googleapis.com",
    "packages.example",
];
const ACCESS_TOKEN: &str = "mock-access-token";

pub struct Instance {
    pub name: String,
    pub address: IpAddr,
    pub tag: &'static str,
}

pub struct Google {
    /// Has `secrets/NAME`, `packages/FILE` and the mock's certificate. Uploads go to `uploads/`.
    dir: PathBuf,
    pub instances: Mutex<Vec<Instance>>,
    /// Each package download: its path, and whether it came with credentials.
    pub downloads: Mutex<Vec<(String, bool)>>,
    pub log_entries: Mutex<Vec<Value>>,
}

struct Request {
    client: IpAddr,
    path: String,
    query: HashMap<String, String>,
    headers: HashMap<String, String>,
    body: Vec<u8>,
}

impl Google {
    /// Serves until the test's process, and with it the namespace, ends.
    pub fn start(dir: &Path) -> Arc<Self> {
        run_ok(command(&[], "ip").args(["address", "add", ADDRESS, "dev", "lo"]));
        fs::create_dir(dir.join("uploads")).unwrap();
        let google = Arc::new(Self {
            dir: dir.into(),
            instances: Mutex::default(),
            downloads: Mutex::default(),
            log_entries: Mutex::default(),
        });
        for (port, tls) in [(80, None), (443, Some(Arc::new(certify(dir))))] {
            let listener = TcpListener::bind((ADDRESS, port)).unwrap();
            let google = google.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let (google, tls) = (google.clone(), tls.clone());
                    thread::spawn(move || google.accept(stream, tls));
                }
            });
        }
        google
    }

    pub fn ca(&self) -> String {
        fs::read_to_string(self.dir.join("mock-agent-ca.pem")).unwrap()
    }

    fn accept(&self, stream: TcpStream, tls: Option<Arc<ServerConfig>>) -> io::Result<()> {
        let client = stream.peer_addr()?.ip();
        match tls {
            Some(tls) => self.serve(
                client,
                StreamOwned::new(ServerConnection::new(tls).unwrap(), stream),
            ),
            None => self.serve(client, stream),
        }
    }

    fn serve(&self, client: IpAddr, stream: impl Read + Write) -> io::Result<()> {
        let mut reader = BufReader::new(stream);
        let request = read_request(client, &mut reader)?;
        let (status, body) = self
            .answer(&request)
            .map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
        let stream = reader.get_mut();
        write!(
            stream,
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        )?;
        stream.write_all(&body)?;
        stream.flush()
    }

    fn answer(&self, request: &Request) -> Option<Vec<u8>> {
        let header = |name: &str| request.headers.get(name).map(String::as_str);
        let authorized = header("authorization") == Some(&format!("Bearer {ACCESS_TOKEN}"));
        let path: Vec<_> = request.path.split('/').skip(1).collect();
        let reply = match (header("host")?, path.as_slice()) {
            (ADDRESS, ["computeMetadata", "v1", key @ ..])
                if header("metadata-flavor") == Some("Google") =>
            {
                return self
                    .metadata(request.client, &key.join("/"))
                    .map(String::into_bytes);
            }
            ("packages.example", [file]) => return self.download(file, authorized),
            _ if !authorized => return None,
            ("storage.googleapis.com", ["packages", file]) => {
                return self.download(file, authorized);
            }
            ("storage.googleapis.com", ["upload", "storage", "v1", "b", "snapshots", "o"]) => {
                let object = request.query.get("name")?.strip_prefix("consul/")?;
                fs::write(self.dir.join("uploads").join(object), &request.body).unwrap();
                json!({})
            }
            ("logging.googleapis.com", ["v2", "entries:write"]) => {
                let body: Value = serde_json::from_slice(&request.body).ok()?;
                self.log_entries
                    .lock()
                    .extend(body["entries"].as_array()?.iter().cloned());
                json!({})
            }
            (
                "secretmanager.googleapis.com",
                [
                    "v1",
                    "projects",
                    PROJECT,
                    "secrets",
                    name,
                    "versions",
                    "latest:access",
                ],
            ) => {
                let data = run_ok(
                    command(&[], "base64")
                        .arg("--wrap=0")
                        .arg(self.dir.join("secrets").join(name)),
                );
                json!({ "payload": { "data": data } })
            }
            (_, ["compute", "v1", "projects", PROJECT, "zones"]) => {
                json!({ "items": [{ "name": "europe-west1-b" }] })
            }
            (
                _,
                [
                    "compute",
                    "v1",
                    "projects",
                    PROJECT,
                    "zones",
                    _,
                    "instances",
                ],
            ) => self.list_instances(),
            _ => return None,
        };
        Some(reply.to_string().into_bytes())
    }

    fn metadata(&self, client: IpAddr, key: &str) -> Option<String> {
        let instances = self.instances.lock();
        let instance = instances
            .iter()
            .find(|instance| instance.address == client)?;
        Some(match key {
            "instance/name" => instance.name.clone(),
            "instance/network-interfaces/0/ip" => client.to_string(),
            "project/project-id" => PROJECT.into(),
            "instance/service-accounts/default/token" => {
                json!({ "access_token": ACCESS_TOKEN, "expires_in": 3600, "token_type": "Bearer" })
                    .to_string()
            }
            _ => return None,
        })
    }

    fn download(&self, file: &str, authorized: bool) -> Option<Vec<u8>> {
        self.downloads.lock().push((file.into(), authorized));
        fs::read(self.dir.join("packages").join(file)).ok()
    }

    fn list_instances(&self) -> Value {
        let describe = |instance: &Instance| json!({ "networkInterfaces": [{ "networkIP": instance.address }], "tags": { "items": [instance.tag] } });
        json!({ "items": self.instances.lock().iter().map(describe).collect::<Vec<_>>() })
    }
}

fn read_request(client: IpAddr, reader: &mut BufReader<impl Read + Write>) -> io::Result<Request> {
    let lines = reader
        .by_ref()
        .lines()
        .take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = lines.collect::<io::Result<Vec<_>>>()?;
    let target = head
        .first()
        .and_then(|line| line.split(' ').nth(1))
        .ok_or(io::ErrorKind::InvalidData)?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let fields = head.iter().filter_map(|line| line.split_once(": "));
    let headers: HashMap<_, _> = fields
        .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        .collect();
    if headers.contains_key("expect") {
        reader
            .get_mut()
            .write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    let mut body = vec![
        0;
        headers
            .get("content-length")
            .map_or(0, |length| length.parse().unwrap())
    ];
    reader.read_exact(&mut body)?;
    let query = url::form_urlencoded::parse(query.as_bytes())
        .into_owned()
        .collect();
    Ok(Request {
        client,
        path: path.into(),
        query,
        headers,
        body,
    })
}

/// A throwaway CA, and a certificate from it for the mocked hosts.
fn certify(dir: &Path) -> ServerConfig {
    let names = HOSTS.map(|host| format!("-additional-dnsname={host}"));
    let files = ConsulCa::create(dir, "mock", &[]).server(&names.each_ref().map(String::as_str));
    let certificate = CertificateDer::from_pem_file(files.cert_file).unwrap();
    let key = PrivateKeyDer::from_pem_file(files.key_file).unwrap();
    #[expect(deprecated, reason = "ring is the only provider in this build")]
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)
        .unwrap()
}

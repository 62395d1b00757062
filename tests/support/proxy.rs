//! A proxy before a real agent's HTTP API, for faults and for what only later versions of Consul say.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, RwLock, RwLockWriteGuard};
use std::thread;

use socket2::SockRef;

/// Gets a request's path, and gives a whole reply or leaves that to the agent.
type Script = Box<dyn Fn(&str) -> Option<String> + Send>;

#[derive(Default)]
struct State {
    script: Mutex<Option<Script>>,
    paths: Mutex<Vec<String>>,
    silence: RwLock<()>,
}

/// The proxy takes requests without a body, one at a time on each connection.
pub struct ApiProxy {
    pub addr: SocketAddr,
    state: Arc<State>,
    listener: Arc<TcpListener>,
}

impl ApiProxy {
    pub const PORT: u16 = 18_502;

    /// Listens at `ip`, the address of the backend whose API the proxy stands for.
    pub fn start(ip: IpAddr, agent: SocketAddr) -> Self {
        let addr = SocketAddr::new(ip, Self::PORT);
        let (listener, state) = (
            Arc::new(TcpListener::bind(addr).unwrap()),
            Arc::<State>::default(),
        );
        let proxy = Self {
            addr,
            state: state.clone(),
            listener: listener.clone(),
        };
        thread::spawn(move || {
            while let Ok((client, _)) = listener.accept() {
                let Ok(agent) = TcpStream::connect(agent) else {
                    continue;
                };
                let streams = Arc::new([client, agent]);
                for pass in [State::pass_requests, State::pass_replies] {
                    let (state, streams) = (state.clone(), streams.clone());
                    thread::spawn(move || {
                        let _ = pass(&state, &streams[0], &streams[1]);
                        streams
                            .iter()
                            .for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
                    });
                }
            }
        });
        proxy
    }

    /// A reply for a script. Each header ends in CRLF.
    pub fn reply(status: u16, headers: &str, body: &str) -> String {
        format!(
            "HTTP/1.1 {status} Scripted\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        )
    }

    pub fn script(&self, script: impl Fn(&str) -> Option<String> + Send + 'static) {
        *self.state.script.lock().unwrap() = Some(Box::new(script));
    }

    /// Holds back the agent's replies until the result is dropped. Connections stay open.
    pub fn silence(&self) -> RwLockWriteGuard<'_, ()> {
        self.state.silence.write().unwrap()
    }

    /// The path and query of each request so far that contains `text`.
    pub fn requests_with(&self, text: &str) -> Vec<String> {
        self.state
            .paths
            .lock()
            .unwrap()
            .iter()
            .filter(|path| path.contains(text))
            .cloned()
            .collect()
    }
}

impl Drop for ApiProxy {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
    }
}

impl State {
    fn pass_requests(&self, mut client: &TcpStream, mut agent: &TcpStream) -> io::Result<()> {
        let (mut reader, mut head) = (BufReader::new(client), String::new());
        while reader.read_line(&mut head)? > 0 {
            if !head.ends_with("\r\n\r\n") {
                continue;
            }
            let path = head.split(' ').nth(1).unwrap_or_default();
            self.paths.lock().unwrap().push(path.into());
            let scripted = self
                .script
                .lock()
                .unwrap()
                .as_ref()
                .and_then(|script| script(path));
            match scripted {
                // An empty reply leaves the request unanswered.
                Some(reply) => client.write_all(reply.as_bytes())?,
                None => agent.write_all(head.as_bytes())?,
            }
            head.clear();
        }
        Ok(())
    }

    fn pass_replies(&self, mut client: &TcpStream, mut agent: &TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let mut bytes = [0; 16_384];
        while let length @ 1.. = agent.read(&mut bytes)? {
            drop(self.silence.read());
            client.write_all(&bytes[..length])?;
        }
        Ok(())
    }
}

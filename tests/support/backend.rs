//! A scripted DNS server, for faults that a real one cannot be made to show.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::address::Loopback;
use super::client::{Transport, frame, read_frame};
use super::script::{Fault, Request, Response};

type Script = Box<dyn FnMut(&Request) -> Response + Send>;

struct State {
    script: Mutex<Script>,
    requests: Mutex<Vec<Request>>,
    probes: AtomicUsize,
    /// Queries served on one TCP connection, and how long it may idle.
    tcp_limits: Mutex<(usize, Option<Duration>)>,
    tcp_accepted: AtomicUsize,
    tcp_streams: Mutex<Vec<Weak<TcpStream>>>,
    killed: AtomicBool,
}

struct Running {
    udp: Arc<UdpSocket>,
    tcp: Arc<TcpListener>,
    threads: [JoinHandle<()>; 3],
}

/// Serves UDP and TCP on one address. It starts out [healthy](Request::healthy).
pub struct Backend {
    pub addr: SocketAddr,
    state: Arc<State>,
    running: Mutex<Option<Running>>,
    loopback: Option<Loopback>,
}

impl Backend {
    pub const PORT: u16 = 18_600;

    pub fn start() -> Self {
        let loopback = Loopback::reserve();
        let mut backend = Self::start_at(loopback.port(Self::PORT));
        backend.loopback = Some(loopback);
        backend
    }

    /// `let [a, b] = Backend::several();`
    pub fn several<const N: usize>() -> [Self; N] {
        std::array::from_fn(|_| Self::start())
    }

    pub fn start_at(addr: SocketAddr) -> Self {
        let state = State {
            script: Mutex::new(Box::new(|request| request.healthy().into())),
            requests: Mutex::default(),
            probes: AtomicUsize::new(0),
            tcp_limits: Mutex::new((usize::MAX, None)),
            tcp_accepted: AtomicUsize::new(0),
            tcp_streams: Mutex::default(),
            killed: AtomicBool::new(false),
        };
        let backend = Self {
            addr,
            state: Arc::new(state),
            running: Mutex::new(None),
            loopback: None,
        };
        backend.open();
        backend
    }

    /// Scripts the replies to client queries. Probes get healthy answers.
    pub fn script<R: Into<Response>>(
        &self,
        mut script: impl FnMut(&Request) -> R + Send + 'static,
    ) {
        self.script_all(move |request| match request.is_probe() {
            true => request.healthy().into(),
            false => script(request).into(),
        });
    }

    /// Scripts every reply, probes included.
    pub fn script_all<R: Into<Response>>(
        &self,
        mut script: impl FnMut(&Request) -> R + Send + 'static,
    ) {
        *self.state.script.lock().unwrap() = Box::new(move |request| script(request).into());
    }

    pub fn fault(&self, fault: Fault) {
        self.script_all(move |request| fault.respond(request));
    }

    /// Ends any script or fault, and opens the port again after [`kill`](Self::kill).
    pub fn heal(&self) {
        self.script_all(Request::healthy);
        self.open();
    }

    /// Closes the port and every connection.
    pub fn kill(&self) {
        let Some(running) = self.running.lock().unwrap().take() else {
            return;
        };
        self.state.killed.store(true, SeqCst);
        // Wake the threads that are blocked on the sockets.
        let _ = running.udp.send_to(&[], self.addr);
        let _ = SockRef::from(&*running.tcp).shutdown(Shutdown::Both);
        for thread in running.threads {
            let _ = thread.join();
        }
        let streams = std::mem::take(&mut *self.state.tcp_streams.lock().unwrap());
        for stream in streams.iter().filter_map(Weak::upgrade) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Closes each new TCP connection after so many queries or so long idle, as Consul does.
    pub fn limit_tcp(&self, queries: usize, idle: Duration) {
        *self.state.tcp_limits.lock().unwrap() = (queries, Some(idle));
    }

    /// How many queries have come, probes apart.
    pub fn queries(&self) -> usize {
        self.state.requests.lock().unwrap().len()
    }

    /// The queries that have come, probes apart.
    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.lock().unwrap().clone()
    }

    pub fn probes(&self) -> usize {
        self.state.probes.load(SeqCst)
    }

    pub fn tcp_accepted(&self) -> usize {
        self.state.tcp_accepted.load(SeqCst)
    }

    pub fn tcp_open(&self) -> usize {
        let streams = self.state.tcp_streams.lock().unwrap();
        streams.iter().filter_map(Weak::upgrade).count()
    }

    fn open(&self) {
        self.running.lock().unwrap().get_or_insert_with(|| {
            self.state.killed.store(false, SeqCst);
            let udp = Arc::new(UdpSocket::bind(self.addr).unwrap());
            SockRef::from(&*udp).set_recv_buffer_size(4 << 20).unwrap();
            let tcp = Arc::new(TcpListener::bind(self.addr).unwrap());
            let (later, delayed) = mpsc::channel();
            let (udp_state, tcp_state) = (self.state.clone(), self.state.clone());
            let (receiver, sender, listener) = (udp.clone(), udp.clone(), tcp.clone());
            let threads = [
                thread::spawn(move || udp_state.serve_udp(&receiver, &later)),
                thread::spawn(move || send_when_due(&sender, &delayed)),
                thread::spawn(move || tcp_state.accept(&listener)),
            ];
            Running { udp, tcp, threads }
        });
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.kill();
    }
}

type Delayed = (Instant, SocketAddr, Vec<Vec<u8>>);

impl State {
    fn respond(&self, bytes: &[u8], transport: Transport, source: SocketAddr) -> Response {
        let Some(request) = Request::decode(bytes, transport, source) else {
            return Response::silence();
        };
        let response = (self.script.lock().unwrap())(&request);
        if request.is_probe() {
            self.probes.fetch_add(1, SeqCst);
        } else {
            self.requests.lock().unwrap().push(request);
        }
        response
    }

    fn serve_udp(&self, socket: &UdpSocket, later: &mpsc::Sender<Delayed>) {
        let mut buffer = [0; 4096];
        while !self.killed.load(SeqCst) {
            let Ok((length, source)) = socket.recv_from(&mut buffer) else {
                continue;
            };
            let Response { delay, packets } =
                self.respond(&buffer[..length], Transport::Udp, source);
            if delay.is_zero() {
                send_all(socket, source, &packets);
            } else {
                let _ = later.send((Instant::now() + delay, source, packets));
            }
        }
    }

    fn accept(self: Arc<Self>, listener: &TcpListener) {
        while let Ok((stream, source)) = listener.accept() {
            let stream = Arc::new(stream);
            self.tcp_accepted.fetch_add(1, SeqCst);
            let handle = Arc::downgrade(&stream);
            self.tcp_streams.lock().unwrap().push(handle);
            let state = self.clone();
            thread::spawn(move || state.serve_tcp(&stream, source));
        }
    }

    /// One query at a time, like Consul.
    fn serve_tcp(&self, mut stream: &TcpStream, source: SocketAddr) -> std::io::Result<()> {
        let (queries, idle) = *self.tcp_limits.lock().unwrap();
        stream.set_nodelay(true)?;
        stream.set_read_timeout(idle)?;
        for _ in 0..queries {
            let response = self.respond(&read_frame(&mut stream)?, Transport::Tcp, source);
            thread::sleep(response.delay);
            for packet in &response.packets {
                stream.write_all(&frame(packet))?;
            }
        }
        Ok(())
    }
}

fn send_all(socket: &UdpSocket, peer: SocketAddr, packets: &[Vec<u8>]) {
    for packet in packets {
        let _ = socket.send_to(packet, peer);
    }
}

fn send_when_due(socket: &UdpSocket, delayed: &mpsc::Receiver<Delayed>) {
    let mut waiting: BTreeMap<(Instant, u64), (SocketAddr, Vec<_>)> = BTreeMap::new();
    for arrival in 0.. {
        let pause = waiting.first_key_value().map_or(Duration::MAX, |(key, _)| {
            key.0.saturating_duration_since(Instant::now())
        });
        match delayed.recv_timeout(pause) {
            Ok((due, peer, packets)) => drop(waiting.insert((due, arrival), (peer, packets))),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                if let Some((_, (peer, packets))) = waiting.pop_first() {
                    send_all(socket, peer, &packets);
                }
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
    }
}

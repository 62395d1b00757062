//! A TCP proxy before Consul's API. Stopping its process makes the API fail without a sign.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use anyhow::Result;

/// Passes each connection on to the same address at `port`.
pub fn serve(listen: SocketAddr, port: u16) -> Result<()> {
    for client in TcpListener::bind(listen)?.incoming() {
        let client = client?;
        let Ok(server) = TcpStream::connect((client.local_addr()?.ip(), port)) else {
            continue;
        };
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            to.set_nodelay(true)?;
            thread::spawn(move || {
                _ = io::copy(&mut from, &mut to);
                _ = to.shutdown(Shutdown::Write);
            });
        }
    }
    Ok(())
}

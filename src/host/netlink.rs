//! Requests to the kernel over netlink.
//!
//! A request is one message. The kernel replies with datagrams of one or more messages each, and ends a list with
//! `NLMSG_DONE` and anything else with `NLMSG_ERROR`. Every call here blocks until that end.

use std::io;

use netlink_packet_core::{
    NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_ALIGNTO, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};

/// Asks the kernel for a list, and visits the payload of each entry.
pub fn dump(
    socket: &Socket,
    kind: u16,
    payload: &[u8],
    visit: impl FnMut(&[u8]),
) -> io::Result<()> {
    send(socket, kind, NLM_F_DUMP, payload)?;
    receive(socket, visit)
}

/// Asks the kernel for a change, and waits for the outcome.
pub fn request(socket: &Socket, kind: u16, payload: &[u8]) -> io::Result<()> {
    send(socket, kind, NLM_F_ACK, payload)?;
    receive(socket, |_| {})
}

/// The value of the first attribute of this kind.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    let found = all.find(|attribute| attribute.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(NLA_HEADER_SIZE..length)
}

fn send(socket: &Socket, kind: u16, flags: u16, payload: &[u8]) -> io::Result<()> {
    let bytes = [&[0; size_of::<libc::nlmsghdr>()], payload].concat();
    let length = bytes.len() as u32;
    let mut request = NetlinkBuffer::new(bytes);
    request.set_length(length);
    request.set_message_type(kind);
    request.set_flags(NLM_F_REQUEST | flags);
    socket.send_to(&request.into_inner(), &SocketAddr::new(0, 0), 0)?;
    Ok(())
}

fn receive(socket: &Socket, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest)
                .map_err(|error| io::Error::other(error.to_string()))?;
            match message.message_type() {
                NLMSG_DONE => return Ok(()),
                // An acknowledgement is an error with the code 0.
                NLMSG_ERROR => {
                    let code = match message.payload().first_chunk() {
                        Some(negated) => -i32::from_ne_bytes(*negated),
                        None => libc::EIO,
                    };
                    if code == 0 {
                        return Ok(());
                    }
                    return Err(io::Error::from_raw_os_error(code));
                }
                _ => visit(message.payload()),
            }
            let length = (message.length() as usize).next_multiple_of(NLMSG_ALIGNTO.into());
            rest = rest.get(length..).unwrap_or_default();
        }
    }
}

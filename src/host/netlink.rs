use std::io;

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_ALIGNTO, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use netlink_sys::{Socket, SocketAddr};

/// Asks the kernel for a list, and visits the payload of each entry.
pub fn dump(
    socket: &Socket,
    kind: u16,
    payload: &[u8],
    mut visit: impl FnMut(&[u8]),
) -> io::Result<()> {
    let bytes = [&[0; size_of::<libc::nlmsghdr>()], payload].concat();
    let length = bytes.len() as u32;
    let mut request = NetlinkBuffer::new(bytes);
    request.set_length(length);
    request.set_message_type(kind);
    request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    socket.send_to(&request.into_inner(), &SocketAddr::new(0, 0), 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest)
                .map_err(|error| io::Error::other(error.to_string()))?;
            match message.message_type() {
                NLMSG_DONE => return Ok(()),
                NLMSG_ERROR => {
                    let code = message
                        .payload()
                        .first_chunk()
                        .map_or(libc::EIO, |code| -i32::from_ne_bytes(*code));
                    return Err(io::Error::from_raw_os_error(code));
                }
                _ => visit(message.payload()),
            }
            let length = (message.length() as usize).next_multiple_of(NLMSG_ALIGNTO.into());
            rest = rest.get(length..).unwrap_or_default();
        }
    }
}

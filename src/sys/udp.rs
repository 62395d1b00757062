//! Batched UDP, with each datagram's local address.

use std::{
    io,
    mem::{self, size_of},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    os::fd::{AsRawFd, BorrowedFd},
    ptr, slice,
};

/// Datagrams in one system call.
pub const BATCH: usize = 64;

/// Makes a socket report the address that each datagram was sent to.
pub fn report_local_address(socket: BorrowedFd<'_>, ipv6: bool) -> io::Result<()> {
    if ipv6 {
        set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)
    } else {
        set_option(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)
    }
}

/// Sets the receive buffer past `net.core.rmem_max`, which takes CAP_NET_ADMIN.
pub fn force_receive_buffer(socket: BorrowedFd<'_>, bytes: usize) -> io::Result<()> {
    set_option(
        socket,
        libc::SOL_SOCKET,
        libc::SO_RCVBUFFORCE,
        bytes.try_into().unwrap_or(libc::c_int::MAX),
    )
}

/// Makes IPv4 replies go unfragmented whatever ICMP claims of the path, which also defeats forged fragments.
/// The kernel then need not choose an IP id for each.
pub fn forbid_fragments(socket: BorrowedFd<'_>, forbid: bool) -> io::Result<()> {
    let mode = if forbid {
        libc::IP_PMTUDISC_PROBE
    } else {
        libc::IP_PMTUDISC_WANT
    };
    set_option(socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, mode)
}

/// Makes the kernel refuse segmented messages, as it does on some devices.
#[cfg(test)]
pub fn omit_checksums(socket: BorrowedFd<'_>) {
    set_option(socket, libc::SOL_SOCKET, libc::SO_NO_CHECK, 1).unwrap();
}

/// How many datagrams the kernel has dropped at this socket. The count wraps.
pub fn drop_count(socket: BorrowedFd<'_>) -> io::Result<u32> {
    let mut info = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut length = mem::size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `info`.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            info.as_mut_ptr().cast(),
            &mut length,
        )
    })?;
    Ok(info[libc::SK_MEMINFO_DROPS as usize])
}

pub(super) fn set_option<T>(
    socket: BorrowedFd<'_>,
    level: libc::c_int,
    name: libc::c_int,
    value: T,
) -> io::Result<()> {
    let length = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel reads `length` bytes, which is the size of `value`, and checks any pointer in it.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            ptr::from_ref(&value).cast(),
            length,
        )
    })
    .map(drop)
}

fn check(result: libc::c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[repr(C)]
#[derive(Clone, Copy)]
union RawAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

/// The control message with a datagram's local address. The data follows the header with no padding, as `CMSG_DATA` expects.
#[repr(C)]
#[derive(Clone, Copy)]
struct LocalAddressControl {
    header: libc::cmsghdr,
    data: PacketInfo,
}

#[repr(C)]
#[derive(Clone, Copy)]
union PacketInfo {
    v4: libc::in_pktinfo,
    v6: libc::in6_pktinfo,
}

/// Two control messages, either of which may be used alone. The padding before `local` is that of `CMSG_SPACE`.
#[repr(C)]
struct SendControl {
    segment_header: libc::cmsghdr,
    segment_size: u16,
    local: LocalAddressControl,
}

/// The arrays that `sendmmsg` works on. Their pointers are set anew before each call.
struct SendSlots {
    headers: [libc::mmsghdr; BATCH],
    vectors: [libc::iovec; BATCH],
    addresses: [RawAddress; BATCH],
    controls: [SendControl; BATCH],
}

impl SendSlots {
    fn new() -> Box<Self> {
        // SAFETY: these C structures hold only integers and raw pointers, for which zero is valid.
        Box::new(unsafe { mem::zeroed() })
    }

    /// Points the header at `index` to `message`, which must outlive the call that sends it.
    fn set(&mut self, index: usize, message: Message<'_>) {
        let header = &mut self.headers[index].msg_hdr;
        let (vector, address, control) = (
            &mut self.vectors[index],
            &mut self.addresses[index],
            &mut self.controls[index],
        );
        vector.iov_base = message.bytes.as_ptr().cast_mut().cast();
        vector.iov_len = message.bytes.len();
        header.msg_iov = vector;
        header.msg_iovlen = 1;

        let mut control_length = 0;
        match message.addressing {
            Addressing::Connected => {
                header.msg_namelen = 0;
                header.msg_name = ptr::null_mut();
            }
            Addressing::Reply { peer, local } => {
                header.msg_namelen = write_address(address, peer) as _;
                header.msg_name = ptr::from_mut(address).cast();
                control_length = write_local_address(&mut control.local, local);
            }
        }
        if let Some(size) = message.segment_size {
            describe::<u16>(
                &mut control.segment_header,
                libc::SOL_UDP,
                libc::UDP_SEGMENT,
            );
            control.segment_size = size;
            control_length += mem::offset_of!(SendControl, local);
            header.msg_control = ptr::from_mut(control).cast();
        } else {
            header.msg_control = ptr::from_mut(&mut control.local).cast();
        }
        header.msg_controllen = control_length as _;
    }
}

pub struct Datagram<'a> {
    pub bytes: &'a mut [u8],
    pub peer: SocketAddr,
    /// Unspecified unless [`report_local_address`] was called on the socket.
    pub local: IpAddr,
    /// The datagram was longer than its buffer.
    pub cut_short: bool,
}

/// Buffers for receiving, reused from call to call.
///
/// The headers keep pointers into the other vectors. Those never change size, and are reached only through `as_ptr`
/// and `as_mut_ptr`, which leave earlier pointers valid, as a reference to a whole vector's contents would not.
pub struct Receiver {
    headers: Vec<libc::mmsghdr>,
    _vectors: Vec<libc::iovec>,
    addresses: Vec<RawAddress>,
    controls: Vec<LocalAddressControl>,
    buffer: Vec<u8>,
    datagram_size: usize,
    received: usize,
}

impl Receiver {
    pub fn new(datagram_size: usize) -> Self {
        let mut receiver = Self::unaddressed(datagram_size);
        for index in 0..BATCH {
            let header = &mut receiver.headers[index].msg_hdr;
            header.msg_name = receiver.addresses.as_mut_ptr().wrapping_add(index).cast();
            header.msg_control = receiver.controls.as_mut_ptr().wrapping_add(index).cast();
            reset_lengths(header);
        }
        receiver
    }

    /// For connected sockets. The datagrams' addresses are not fetched, and mean nothing.
    pub fn unaddressed(datagram_size: usize) -> Self {
        // SAFETY: these C structures hold only integers and raw pointers, for which zero is valid.
        let (header, address, control) = unsafe { mem::zeroed() };
        let mut headers: Vec<libc::mmsghdr> = vec![header; BATCH];
        let mut buffer = vec![0_u8; BATCH * datagram_size];
        let mut vectors = Vec::with_capacity(BATCH);
        for index in 0..BATCH {
            let start = buffer.as_mut_ptr().wrapping_add(index * datagram_size);
            vectors.push(libc::iovec {
                iov_base: start.cast(),
                iov_len: datagram_size,
            });
        }
        for (index, header) in headers.iter_mut().enumerate() {
            header.msg_hdr.msg_iov = vectors.as_mut_ptr().wrapping_add(index);
            header.msg_hdr.msg_iovlen = 1;
        }
        Self {
            headers,
            _vectors: vectors,
            addresses: vec![address; BATCH],
            controls: vec![control; BATCH],
            buffer,
            datagram_size,
            received: 0,
        }
    }

    /// Takes up to [`BATCH`] datagrams. A blocking socket waits for the first one only.
    pub fn receive(&mut self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        for filled in &mut self.headers[..mem::take(&mut self.received)] {
            reset_lengths(&mut filled.msg_hdr);
        }
        let headers = self.headers.as_mut_ptr();
        // SAFETY: there are `BATCH` headers. Each pointer in them is null, or is still valid (see the type) and has
        // its true length: the kernel changes lengths only in slots that it fills, and those were just set again.
        self.received = check(unsafe {
            libc::recvmmsg(
                socket.as_raw_fd(),
                headers,
                BATCH as _,
                libc::MSG_WAITFORONE,
                ptr::null_mut(),
            )
        })?;
        Ok(self.received)
    }

    /// What the last call to [`Receiver::receive`] took.
    pub fn datagrams(&mut self) -> impl Iterator<Item = Datagram<'_>> {
        let (buffer, size) = (self.buffer.as_mut_ptr(), self.datagram_size);
        let (addresses, controls) = (self.addresses.as_ptr(), self.controls.as_ptr());
        self.headers[..self.received]
            .iter()
            .enumerate()
            .map(move |(index, header)| {
                let length = size.min(header.msg_len as usize);
                // SAFETY: `index` is below `BATCH`, so all three lie within their initialised vectors. The slots do not
                // overlap and each is visited once, and `self` stays borrowed for as long as the bytes are.
                let (bytes, address, control) = unsafe {
                    (
                        slice::from_raw_parts_mut(buffer.add(index * size), length),
                        &*addresses.add(index),
                        &*controls.add(index),
                    )
                };
                Datagram {
                    bytes,
                    peer: read_address(address),
                    local: read_local_address(&header.msg_hdr, control),
                    cut_short: header.msg_hdr.msg_flags & libc::MSG_TRUNC != 0,
                }
            })
    }
}

fn reset_lengths(header: &mut libc::msghdr) {
    if !header.msg_name.is_null() {
        header.msg_namelen = size_of::<RawAddress>() as _;
        header.msg_controllen = size_of::<LocalAddressControl>() as _;
    }
}

fn read_address(address: &RawAddress) -> SocketAddr {
    // SAFETY: the whole union is initialised, and any bits are valid for either member.
    let (v4, v6) = unsafe { (address.v4, address.v6) };
    if libc::c_int::from(v4.sin_family) == libc::AF_INET {
        (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()
    } else {
        SocketAddrV6::new(
            v6.sin6_addr.s6_addr.into(),
            u16::from_be(v6.sin6_port),
            0,
            v6.sin6_scope_id,
        )
        .into()
    }
}

fn read_local_address(header: &libc::msghdr, control: &LocalAddressControl) -> IpAddr {
    // SAFETY: the whole union is initialised, and any bits are valid for either member.
    let (v4, v6) = unsafe { (control.data.v4, control.data.v6) };
    match (control.header.cmsg_level, control.header.cmsg_type) {
        // The slot still holds an earlier datagram's.
        _ if header.msg_controllen == 0 => Ipv4Addr::UNSPECIFIED.into(),
        (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
            Ipv4Addr::from(v4.ipi_spec_dst.s_addr.to_ne_bytes()).into()
        }
        (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => Ipv6Addr::from(v6.ipi6_addr.s6_addr).into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// Where a message goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Addressing {
    /// To a connected socket's peer.
    Connected,
    /// To `peer` from `local`. If `local` is unspecified, the kernel chooses.
    Reply { peer: SocketAddr, local: IpAddr },
}

pub struct Message<'a> {
    pub bytes: &'a [u8],
    pub addressing: Addressing,
    /// Has the kernel cut the bytes into datagrams of this size.
    pub segment_size: Option<u16>,
}

impl<'a> Message<'a> {
    pub fn single(bytes: &'a [u8], addressing: Addressing) -> Self {
        Self {
            bytes,
            addressing,
            segment_size: None,
        }
    }
}

/// Buffers for sending, reused from call to call.
pub struct Sender {
    slots: Box<SendSlots>,
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            slots: SendSlots::new(),
        }
    }
}

impl Sender {
    /// Sends every message. One that fails is passed to `failed` by its position, and the rest still go.
    pub fn send<'a>(
        &mut self,
        socket: BorrowedFd<'_>,
        messages: impl IntoIterator<Item = Message<'a>>,
        mut failed: impl FnMut(usize, io::Error),
    ) {
        let mut messages = messages.into_iter().fuse();
        let mut done = 0;
        loop {
            let mut count = 0;
            for message in messages.by_ref().take(BATCH) {
                self.slots.set(count, message);
                count += 1;
            }
            let mut next = 0;
            while next < count {
                let headers = &mut self.slots.headers[next..count];
                // SAFETY: `set` pointed each header at memory of `self` and at bytes that live for 'a.
                match check(unsafe {
                    libc::sendmmsg(
                        socket.as_raw_fd(),
                        headers.as_mut_ptr(),
                        headers.len() as _,
                        0,
                    )
                }) {
                    Ok(sent) => next += sent,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => {
                        failed(done + next, error);
                        next += 1;
                    }
                }
            }
            if count < BATCH {
                return;
            }
            done += count;
        }
    }
}

fn in_addr(ip: Ipv4Addr) -> libc::in_addr {
    libc::in_addr {
        s_addr: u32::from_ne_bytes(ip.octets()),
    }
}

/// Returns the address's length.
fn write_address(address: &mut RawAddress, peer: SocketAddr) -> usize {
    match peer {
        SocketAddr::V4(peer) => {
            address.v4 = libc::sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: peer.port().to_be(),
                sin_addr: in_addr(*peer.ip()),
                sin_zero: [0; 8],
            };
            size_of::<libc::sockaddr_in>()
        }
        SocketAddr::V6(peer) => {
            address.v6 = libc::sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: peer.port().to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr {
                    s6_addr: peer.ip().octets(),
                },
                sin6_scope_id: peer.scope_id(),
            };
            size_of::<libc::sockaddr_in6>()
        }
    }
}

/// Returns the control message's length. The interface stays 0, so that the routing table chooses the way out.
fn write_local_address(control: &mut LocalAddressControl, local: IpAddr) -> usize {
    match local {
        _ if local.is_unspecified() => 0,
        IpAddr::V4(ip) => {
            let ipi_addr = in_addr(Ipv4Addr::UNSPECIFIED);
            control.data.v4 = libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: in_addr(ip),
                ipi_addr,
            };
            describe::<libc::in_pktinfo>(&mut control.header, libc::IPPROTO_IP, libc::IP_PKTINFO)
        }
        IpAddr::V6(ip) => {
            control.data.v6 = libc::in6_pktinfo {
                ipi6_addr: libc::in6_addr {
                    s6_addr: ip.octets(),
                },
                ipi6_ifindex: 0,
            };
            describe::<libc::in6_pktinfo>(
                &mut control.header,
                libc::IPPROTO_IPV6,
                libc::IPV6_PKTINFO,
            )
        }
    }
}

/// Fills in the header for data of type `T`, and returns the control message's length.
fn describe<T>(header: &mut libc::cmsghdr, level: libc::c_int, kind: libc::c_int) -> usize {
    let length = size_of::<libc::cmsghdr>() + size_of::<T>();
    header.cmsg_len = length as _;
    header.cmsg_level = level;
    header.cmsg_type = kind;
    length
}

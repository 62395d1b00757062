//! The writing end of a two-way Frame Streams connection, which carries dnstap.
//!
//! A frame is a length of four bytes and that much data, and an empty frame announces a control frame. tokio-util's
//! codec does that framing.
//!
//! The writer sends READY, awaits ACCEPT, and sends START. Data frames follow. At the end the writer sends STOP and
//! awaits FINISH. The `framestream` crate lacks this handshake, which collectors wait for.

use std::{
    io::{self, ErrorKind, Read, Write},
    mem::MaybeUninit,
    time::Duration,
};

use socket2::{SockAddr, Socket, Type};
use tokio_util::{
    bytes::{Buf, BufMut, BytesMut},
    codec::{Decoder, Encoder, LengthDelimitedCodec},
};

/// The limit for connecting, and for each read and write. The gateway's stop waits for at most a few such calls.
const IO_TIMEOUT: Duration = Duration::from_secs(1);
/// The limit of libfstrm, the reference implementation.
const MAX_CONTROL_FRAME_BYTES: usize = 512;
const CONTENT_TYPE_FIELD: u32 = 1;

#[derive(Clone, Copy)]
enum ControlFrame {
    Accept = 1,
    Start = 2,
    Stop = 3,
    Ready = 4,
    Finish = 5,
}

pub fn encode_frame(data: &[u8], out: &mut BytesMut) {
    // The codec refuses only frames above 8 MiB, and a DNS message has at most 64 KiB.
    let _ = LengthDelimitedCodec::new().encode(data, out);
}

pub struct FrameStream {
    socket: Socket,
}

impl FrameStream {
    pub fn connect(address: &SockAddr, content_type: &str) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        // On Linux this bounds `connect` too.
        socket.set_write_timeout(Some(IO_TIMEOUT))?;
        socket.set_read_timeout(Some(IO_TIMEOUT))?;
        socket
            .connect(address)
            .map_err(|error| match error.raw_os_error() {
                Some(libc::EINPROGRESS | libc::EAGAIN) => ErrorKind::TimedOut.into(),
                _ => error,
            })?;
        let mut stream = Self { socket };
        stream.send(ControlFrame::Ready, Some(content_type))?;
        stream.expect(ControlFrame::Accept).map_err(|_| {
            io::Error::other(
                "it does not answer the Frame Streams handshake, so it may be no dnstap collector",
            )
        })?;
        stream.send(ControlFrame::Start, Some(content_type))?;
        Ok(stream)
    }

    /// Whether the collector is still there. The kernel takes one more write after the peer has gone, and those
    /// entries would be lost uncounted.
    pub fn is_open(&self) -> bool {
        let peeked = self.socket.recv_with_flags(
            &mut [MaybeUninit::uninit()],
            libc::MSG_PEEK | libc::MSG_DONTWAIT,
        );
        peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Sends part of a run of frames.
    pub fn write(&mut self, frames: &[u8]) -> io::Result<usize> {
        self.socket
            .write(frames)
            .map_err(|error| match error.kind() {
                ErrorKind::WouldBlock => io::Error::other("the collector has stopped reading"),
                _ => error,
            })
    }

    /// Returns once the collector has read everything.
    pub fn finish(mut self) -> io::Result<()> {
        self.send(ControlFrame::Stop, None)?;
        self.expect(ControlFrame::Finish)
    }

    fn send(&mut self, control: ControlFrame, content_type: Option<&str>) -> io::Result<()> {
        let (mut body, mut frames) = (BytesMut::new(), BytesMut::new());
        body.put_u32(control as u32);
        if let Some(content_type) = content_type {
            body.put_u32(CONTENT_TYPE_FIELD);
            encode_frame(content_type.as_bytes(), &mut body);
        }
        encode_frame(&[], &mut frames);
        encode_frame(&body, &mut frames);
        self.socket.write_all(&frames)
    }

    fn expect(&mut self, control: ControlFrame) -> io::Result<()> {
        let mut codec = LengthDelimitedCodec::builder()
            .max_frame_length(MAX_CONTROL_FRAME_BYTES)
            .new_codec();
        let (mut received, mut chunk) = (BytesMut::new(), [0; MAX_CONTROL_FRAME_BYTES]);
        let mut next_frame = || loop {
            if let Some(frame) = codec.decode(&mut received)? {
                return Ok(frame);
            }
            match self.socket.read(&mut chunk)? {
                0 => return Err(io::Error::from(ErrorKind::UnexpectedEof)),
                count => received.extend_from_slice(&chunk[..count]),
            }
        };
        let is_expected =
            next_frame()?.is_empty() && next_frame()?.try_get_u32() == Ok(control as u32);
        if is_expected {
            Ok(())
        } else {
            Err(ErrorKind::InvalidData.into())
        }
    }
}

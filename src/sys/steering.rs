//! Has the kernel choose among a port's `SO_REUSEPORT` sockets by the name in each query, so that identical
//! questions meet in one worker and share a flight.

use std::{io, os::fd::BorrowedFd};

use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_B, BPF_IMM, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MISC,
    BPF_MOD, BPF_MUL, BPF_OR, BPF_RET, BPF_RSH, BPF_TAX, BPF_TXA, BPF_X, sock_filter,
};

use super::udp::set_option;

/// The name follows the DNS header.
const NAME_OFFSET: u32 = 12;
/// Classic BPF has no loops, and jumps over at most 255 instructions.
const NAME_BYTES: u32 = 40;
const STEPS_PER_BYTE: u32 = 6;

fn step(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

/// Hashes the start of the name into register X, ignoring letter case. A packet that ends first goes to socket 0.
fn program(sockets: u32) -> Vec<sock_filter> {
    let mut program = vec![step(BPF_LDX | BPF_IMM, 0)];
    for index in 0..NAME_BYTES {
        let to_the_end = ((NAME_BYTES - index) * STEPS_PER_BYTE - 2) as u8;
        program.extend([
            step(BPF_LD | BPF_B | BPF_ABS, NAME_OFFSET + index),
            sock_filter {
                jt: to_the_end,
                ..step(BPF_JMP | BPF_JEQ, 0)
            },
            step(BPF_ALU | BPF_OR, 0x20),
            step(BPF_ALU | BPF_ADD | BPF_X, 0),
            step(BPF_ALU | BPF_MUL, 0x9e37_79b1),
            step(BPF_MISC | BPF_TAX, 0),
        ]);
    }
    program.extend([
        step(BPF_MISC | BPF_TXA, 0),
        step(BPF_ALU | BPF_RSH, 16),
        step(BPF_ALU | BPF_MOD, sockets),
        step(BPF_RET | BPF_A, 0),
    ]);
    program
}

/// Applies to all the `sockets` that share this one's address.
pub fn steer_by_name(socket: BorrowedFd<'_>, sockets: u32) -> io::Result<()> {
    let mut steps = program(sockets);
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // The kernel copies the steps during the call.
    set_option(
        socket,
        libc::SOL_SOCKET,
        libc::SO_ATTACH_REUSEPORT_CBPF,
        program,
    )
}

/// Goes back to the kernel's own choice, by the client's address and port.
pub fn steer_by_client(socket: BorrowedFd<'_>) {
    // Fails if there is no program, which is as good.
    let _ = set_option(socket, libc::SOL_SOCKET, libc::SO_DETACH_REUSEPORT_BPF, 0);
}

//! The control socket, and the commands that use it.

#[path = "../support/mod.rs"]
mod support;

mod cache;
mod consul_faults;
mod interventions;
mod query_log;
mod services;
mod socket;
mod status;
mod tail;
mod top;
mod trace;

use hickory_proto::rr::Name;
use support::*;

/// Would clear the screen, set the window's title, end a JSON string, start a new line and run a command.
const HOSTILE_LABEL: &[u8] = b"\x1b[2J\x1b]0;x\x07\"'\r\n$(id).\\\xff\0";
const HOSTILE_NAME: &str =
    r"\027\0912J\027\0930\059x\007\034\039\013\010\036\040id\041\046\092\255\000.service.consul";

fn hostile_query() -> Message {
    let mut message = query("placeholder", RecordType::A);
    message.queries[0].name = Name::from_labels([HOSTILE_LABEL, b"service", b"consul"]).unwrap();
    message
}

/// A backend that says NODATA for the hostile name, which has no address.
fn tolerant_backend() -> Backend {
    let backend = Backend::start();
    backend.script(|request| match request.name.contains('\\') {
        true => request.negative(ResponseCode::NoError, 0),
        false => request.healthy(),
    });
    backend
}

fn gateway_before(backends: &[&Backend]) -> Gateway {
    let addresses: Vec<_> = backends.iter().map(|backend| backend.addr).collect();
    let gateway = Gateway::start(&zone("consul", &addresses));
    gateway.wait_all_good();
    gateway
}

/// The output of a command that must succeed, and must print nothing that a terminal would obey.
#[track_caller]
fn output(gateway: &Gateway, args: &[&str]) -> String {
    let text = run_ok(&mut gateway.command(args));
    assert_harmless(&text);
    text
}

/// The message of a command that must fail.
#[track_caller]
fn complaint(gateway: &Gateway, args: &[&str]) -> String {
    let finished = gateway.cli(args);
    assert!(
        !finished.success() && finished.stdout.is_empty(),
        "{finished}"
    );
    finished.stderr
}

#[track_caller]
fn assert_harmless(text: &str) {
    assert!(
        text.chars().all(|c| c == '\n' || !c.is_control()),
        "{text:?}"
    );
}

fn has_line(text: &str, parts: &[&str]) -> bool {
    text.lines()
        .any(|line| parts.iter().all(|part| line.contains(part)))
}

#[track_caller]
fn assert_line(text: &str, parts: &[&str]) {
    assert!(
        has_line(text, parts),
        "no line has all of {parts:?} in:\n{text}"
    );
}

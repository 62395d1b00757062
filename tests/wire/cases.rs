//! Rules from the RFCs that random messages would seldom meet.

use dnsgate::wire::{
    self, Edits, ExtendedError, Fault, Opt, Query, Question, Subnet, Trail, rcode,
};
use hickory_proto::{
    op::{self, Edns, Message, OpCode},
    rr::{
        DNSClass, Name, RData, Record, RecordType,
        rdata::{A, CNAME, SRV, TXT, opt::EdnsOption},
    },
};

use crate::{edits, relay};

const CLIENT_SUBNET: u16 = 8;

fn name(text: &str) -> Name {
    Name::from_ascii(format!("{text}.")).unwrap()
}

fn query(qtype: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(op::Query::query(name("web"), qtype));
    message.edns = Some(Edns::new());
    message
}

fn reply(qtype: RecordType, answers: impl IntoIterator<Item = Record>) -> Message {
    let mut message = Message::response(7, OpCode::Query);
    message
        .add_query(op::Query::query(name("web"), qtype))
        .add_answers(answers);
    message
}

fn record(owner: &str, data: RData) -> Record {
    Record::from_rdata(name(owner), 5, data)
}

fn address(owner: &str, host: u8) -> Record {
    record(owner, RData::A(A::new(10, 0, 0, host)))
}

fn cname(owner: &str, target: &str) -> Record {
    record(owner, RData::CNAME(CNAME(name(target))))
}

fn with_subnet(mut message: Message, data: &[u8]) -> Vec<u8> {
    message
        .edns
        .insert(Edns::new())
        .options_mut()
        .insert(EdnsOption::Unknown(CLIENT_SUBNET, data.to_vec()));
    message.to_vec().unwrap()
}

#[test]
fn a_chain_is_followed_in_any_order_and_among_other_records() {
    let text = || {
        record(
            "b",
            RData::TXT(TXT::try_new([b"x".to_vec()].into_iter()).unwrap()),
        )
    };
    for (answers, end) in [
        (vec![cname("web", "a")], Some(&b"\x01a\0"[..])),
        (
            vec![cname("web", "a"), cname("A", "b"), text()],
            Some(b"\x01b\0"),
        ),
        (vec![cname("a", "b"), cname("web", "a")], Some(b"\x01b\0")),
        (
            vec![cname("web", "a"), address("other", 1)],
            Some(b"\x01a\0"),
        ),
        (vec![address("a", 1), cname("web", "a")], None),
        (vec![address("web", 1), cname("other", "a")], None),
        // A loop is followed for an even number of links.
        (
            vec![cname("web", "a"), cname("a", "web")],
            Some(b"\x03web\0"),
        ),
    ] {
        let (bytes, mut scratch) = (
            reply(RecordType::A, answers.clone()).to_vec().unwrap(),
            None,
        );
        let answer = wire::scan(&bytes, &mut scratch).unwrap();
        let last = answer.cname_targets().last();
        let dangling = last.filter(|last| !answer.has_data_for(last));
        assert_eq!(dangling.as_deref(), end, "{answers:?}");
    }
}

#[test]
fn a_backup_service_record_never_comes_first() {
    let instance =
        |priority, target| record("web", RData::SRV(SRV::new(priority, 1, 80, name(target))));
    let sent = reply(
        RecordType::SRV,
        [instance(1, "a"), instance(1, "b"), instance(2, "backup")],
    );
    for rotation in 0..6 {
        let got = relay(
            &query(RecordType::SRV),
            &sent.to_vec().unwrap(),
            &Edits {
                rotation,
                ..edits(512)
            },
        );
        assert_eq!(
            (&got.answers[0], &got.answers[2]),
            (&sent.answers[rotation % 2], &sent.answers[2])
        );
    }
}

#[test]
fn class_any_is_asked_as_in_and_echoed() {
    let mut any = query(RecordType::A);
    any.queries[0].query_class = DNSClass::ANY;
    let got = relay(
        &any,
        &reply(RecordType::A, [address("web", 1)]).to_vec().unwrap(),
        &edits(512),
    );
    assert_eq!(
        (got.queries[0].query_class, got.answers[0].dns_class),
        (DNSClass::ANY, DNSClass::IN)
    );
    assert!(got.metadata.recursion_available);
}

#[test]
fn an_error_has_an_opt_whatever_the_number_of_questions() {
    for questions in [0, 2] {
        let mut message = query(RecordType::A);
        message.queries = vec![message.queries[0].clone(); questions];
        let (packet, mut out) = (message.to_vec().unwrap(), Vec::new());
        let parsed = Query::parse(&packet).unwrap();
        assert_eq!(parsed.fault, Some(Fault::Malformed));
        wire::write_error(
            &mut out,
            &parsed.request,
            parsed.question,
            rcode::FORMERR,
            Opt::plain(1232),
        );
        assert!(
            Message::from_vec(&out).unwrap().edns.is_some(),
            "{questions} questions"
        );
    }
}

#[test]
fn the_extended_error_goes_before_any_record() {
    let sent = reply(RecordType::A, (0..40).map(|host| address("web", host)))
        .to_vec()
        .unwrap();
    let extended_error = Some(ExtendedError {
        code: ExtendedError::STALE_ANSWER,
        text: "",
    });
    let opt = Opt {
        extended_error,
        ..Opt::plain(1232)
    };
    let (opt_len, error_len) = (11, 6);
    for (spare, options) in [(error_len, 1), (error_len - 1, 0)] {
        let got = relay(
            &query(RecordType::A),
            &sent,
            &Edits {
                opt,
                ..edits(sent.len() + opt_len + spare)
            },
        );
        assert_eq!((got.answers.len(), got.metadata.truncation), (40, false));
        assert_eq!(got.edns.unwrap().options().as_ref().len(), options);
    }
}

#[test]
fn a_client_subnet_is_checked() {
    for (data, fault) in [
        (&[0, 1, 23, 0, 10, 1, 2][..], None),
        (&[0, 0, 0, 0], None),
        (&[0, 1, 23, 0, 10, 1, 3], Some(Fault::Malformed)),
        (&[0, 1, 24, 0, 10, 1], Some(Fault::Malformed)),
        (&[0, 1, 8, 0, 10, 0], Some(Fault::Malformed)),
        (&[0, 3, 8, 0, 10], Some(Fault::Malformed)),
    ] {
        assert_eq!(
            Query::parse(&with_subnet(query(RecordType::A), data))
                .unwrap()
                .fault,
            fault,
            "{data:?}"
        );
    }
}

#[test]
fn a_reply_about_another_subnet_is_no_reply() {
    let mut question = Question::new(b"\x03web\0", wire::rtype::A);
    question.subnet = Some(Subnet::host([10, 1, 2, 3].into()));
    let empty = || reply(RecordType::A, []);
    assert!(wire::answers_question(
        &empty().to_vec().unwrap(),
        &question
    ));
    assert!(wire::answers_question(
        &with_subnet(empty(), &[0, 1, 32, 24, 10, 1, 2, 3]),
        &question
    ));
    assert!(!wire::answers_question(
        &with_subnet(empty(), &[0, 1, 32, 0, 10, 1, 2, 4]),
        &question
    ));
    assert!(!wire::answers_question(
        &with_subnet(empty(), &[0, 1, 24, 0, 10, 1, 2]),
        &question
    ));
}

#[test]
fn a_query_without_edns_differs_only_in_that() {
    let question = Question::new(b"\x03web\0", wire::rtype::A);
    let (mut with, mut without) = (Vec::new(), Vec::new());
    question.write(&mut with, 1, 4096, &Trail::default());
    question.write_without_edns(&mut without, 1);
    let [with, without] = [with, without].map(|bytes| Message::from_vec(&bytes).unwrap());
    assert_eq!(
        (
            without.queries,
            without.edns,
            without.metadata.recursion_desired
        ),
        (with.queries, None, true)
    );
}

//! Takes arbitrary bytes down every path that a packet can reach. The fuzz targets use this too.

use dnsgate::wire::{
    self, Edits, ExtendedError, HEADER_LEN, Opt, Part, Query, Question, Renaming, Rewriter, Subset,
    Trail, Ttl, rcode,
};

const REASON: ExtendedError = ExtendedError {
    code: 3,
    text: "why",
};

pub fn query(packet: &[u8]) {
    let Some(query) = Query::parse(packet) else {
        return;
    };
    let mut out = Vec::new();
    wire::write_error(
        &mut out,
        &query.request,
        query.question,
        rcode::REFUSED,
        Opt::plain(1232),
    );
    assert!(
        out.len() <= packet.len(),
        "a refusal is larger than its query"
    );
    hickory_proto::op::Message::from_vec(&out).expect("a refusal is well formed");
    wire::append_bad_key(&mut out, 0, packet, query.question);
    if query.fault.is_none() {
        let mut question = Question::of(&query);
        question.subnet = query.request.subnet;
        out.clear();
        question.write(
            &mut out,
            1,
            4096,
            &Trail::extended(query.trail, *b"mark").unwrap_or_default(),
        );
        let upstream = Query::parse(&out).expect("the upstream query is a query");
        assert_eq!(
            (upstream.fault, upstream.question),
            (None, question.bytes())
        );
    }
}

pub fn reply(packet: &[u8]) {
    let mut scratch = None;
    let Some(answer) = wire::scan(packet, &mut scratch) else {
        return;
    };
    let mut asking = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    asking.extend_from_slice(&packet[HEADER_LEN..]);
    let query = Query::parse(&asking).expect("QR is clear");
    if let Some(target) = answer.cname_targets().last() {
        answer.has_data_for(&target);
    }
    let edit = |record: wire::RecordView<'_>| match (record.target(), record.covered_type()) {
        (Some(target), _) if target == record.owner() => wire::RecordEdit::Drop,
        (_, wire::rtype::TXT) => wire::RecordEdit::Replace { ttl: 1, data: &[] },
        _ => wire::RecordEdit::Keep,
    };
    let edits: Vec<_> = answer.records().map(edit).collect();
    let _ = Rewriter::default().edit(answer, Ttl::Fixed(1), &edits);
    let part = Part {
        answer,
        ttl: Ttl::Aged(1),
        renaming: Some(Renaming {
            from: b"\0",
            to: b"\x05alias\0",
        }),
    };
    let _ = Rewriter::default().join(query.question, [part].into_iter(), part);
    let subset = Some(Subset::For([10, 0, 0, 1].into()));
    for (limit, ttl, subset) in [
        (512, Ttl::Aged(1), None),
        (512, Ttl::Fixed(5), subset),
        (65_535, Ttl::Aged(0), None),
    ] {
        let opt = Opt {
            extended_error: Some(REASON),
            ..Opt::plain(1232)
        };
        let edits = Edits {
            limit,
            ttl,
            rotation: 3,
            subset,
            opt,
        };
        let mut out = Vec::new();
        wire::write_answer(&mut out, &query.request, query.question, answer, &edits);
        assert!(out.len() <= limit, "a reply is over its limit");
    }
}

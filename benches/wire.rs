//! What it costs to read a query, check a reply, and fit it to a client.

#[expect(dead_code, reason = "the engine's tests use the rest")]
#[path = "../tests/engine/fixture.rs"]
mod fixture;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use dnsgate::wire::{self, Edits, Opt, Query, Question, Ttl, rtype};

fn wire(criterion: &mut Criterion) {
    let packet = fixture::query(1, "web.service.dc1.consul");
    criterion.bench_function("parse a query", |bencher| {
        bencher.iter(|| Query::parse(black_box(&packet)).map(|query| Question::of(&query)));
    });
    let query = Query::parse(&packet).unwrap();
    for count in [2, 120] {
        let mut reply = Vec::new();
        fixture::write_reply(
            &mut reply,
            &packet,
            0,
            30,
            &vec![(rtype::A, &[10, 0, 0, 1][..]); count],
        );
        criterion.bench_function(&format!("check {count} addresses"), |bencher| {
            bencher.iter(|| wire::scan(black_box(&reply), &mut None).map(|answer| answer.shape));
        });
        let (mut scratch, mut out) = (None, Vec::new());
        let answer = wire::scan(&reply, &mut scratch).unwrap().ready_to_rotate();
        let edits = Edits {
            limit: 1232,
            ttl: Ttl::Aged(3),
            rotation: 1,
            subset: None,
            opt: Opt::plain(1232),
        };
        criterion.bench_function(
            &format!("age, rotate and fit {count} addresses"),
            |bencher| {
                bencher.iter(|| {
                    out.clear();
                    wire::write_answer(
                        &mut out,
                        &query.request,
                        query.question,
                        black_box(answer),
                        &edits,
                    )
                });
            },
        );
    }
}

criterion_group!(benches, wire);
criterion_main!(benches);

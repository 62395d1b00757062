//! The engine's time for a query, without any system call. The forwarding figures include making the replies.

#[path = "../tests/engine/fixture.rs"]
mod fixture;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use fixture::Loopback;

const BATCH: usize = 64;

fn engine(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("engine");
    group.throughput(Throughput::Elements(BATCH as u64));
    // A million names do not fit in the cache, so each is new again when its turn comes.
    let cases = [
        ("cache hits", 1024, 86_400, true),
        ("known names at TTL 0", 1024, 0, true),
        ("new names", 1 << 20, 0, true),
        ("no cache", 1024, 0, false),
        ("coalescing", 1, 0, true),
    ];
    for (title, names, ttl, cached) in cases {
        let query = |index| {
            fixture::query(
                index as u16,
                &format!("web-{}.service.consul", index % names),
            )
        };
        let queries: Vec<_> = (0..BATCH.max(names)).map(query).collect();
        let mut batches = queries.chunks(BATCH).cycle();
        let mut policy = fixture::policy();
        policy.cache = policy.cache.filter(|_| cached);
        let mut gateway = Loopback::new(policy, ttl);
        group.bench_function(title, |bencher| {
            bencher.iter(|| assert_eq!(gateway.exchange(batches.next().unwrap()), BATCH))
        });
    }

    let query = |id| fixture::query(id, &format!("web-{id}.service.consul"));
    let queries: Vec<_> = (0..BATCH as u16).map(query).collect();
    let mut gateway = Loopback::new(fixture::policy(), 0).watched();
    group.bench_function("watched hits", |bencher| {
        bencher.iter(|| assert_eq!(gateway.exchange(&queries), BATCH))
    });
    assert!(gateway.flights() < 100 * BATCH as u64, "they were not hits");
}

criterion_group!(benches, engine);
criterion_main!(benches);

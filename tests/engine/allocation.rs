use crate::fixture::{self, Loopback};

/// Allocations in 200 batches of 64 queries for `names` names, after enough for the tables to reach their size.
fn allocations(gateway: &mut Loopback, names: u16) -> u64 {
    let queries: Vec<_> = (0..64)
        .map(|id| fixture::query(id, &format!("web-{}.service.consul", id % names)))
        .collect();
    let mut run =
        |batches| (0..batches).for_each(|_| assert_eq!(gateway.exchange(&queries), queries.len()));
    run(1000);
    allocation_counter::measure(|| run(200)).count_total
}

#[test]
fn forwarding_and_refreshing_last_good_answers_does_not_allocate() {
    assert_eq!(allocations(&mut Loopback::new(fixture::policy(), 0), 64), 0);
}

#[test]
fn forwarding_without_a_cache_does_not_allocate() {
    let mut policy = fixture::policy();
    policy.cache = None;
    assert_eq!(allocations(&mut Loopback::new(policy, 0), 64), 0);
}

#[test]
fn coalescing_does_not_allocate() {
    assert_eq!(allocations(&mut Loopback::new(fixture::policy(), 0), 4), 0);
}

#[test]
fn cache_hits_do_not_allocate() {
    assert_eq!(
        allocations(&mut Loopback::new(fixture::policy(), 300), 64),
        0
    );
}

#[test]
fn watched_hits_do_not_allocate() {
    let mut gateway = Loopback::new(fixture::policy(), 0).watched();
    assert_eq!(allocations(&mut gateway, 64), 0);
    assert!(gateway.flights() <= 6 * 64, "they were not hits");
}

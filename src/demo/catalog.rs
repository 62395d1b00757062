//! A few services and nodes, under the names that Consul would give them.

use std::{net::IpAddr, sync::Arc};

use hickory_proto::rr::{
    Name, RData, Record,
    rdata::{SOA, SRV},
};
use hickory_server::{
    store::in_memory::InMemoryZoneHandler,
    zone_handler::{AxfrPolicy, Catalog, ZoneType},
};

struct DemoInstance {
    service: &'static str,
    tag: Option<&'static str>,
    node: String,
    address: IpAddr,
    port: u16,
}

fn instances() -> Vec<DemoInstance> {
    let group = |service: &'static str, subnet: u8, count: u8, port: u16| {
        (1..=count).map(move |number| DemoInstance {
            service,
            tag: (service == "db").then_some(if number == 1 { "primary" } else { "replica" }),
            node: format!("{service}-{number}"),
            address: [10, 0, subnet, number].into(),
            port,
        })
    };
    // More workers than fit in a UDP reply, to show truncation.
    let groups = [
        group("consul", 0, 3, 8300),
        group("web", 1, 3, 8080),
        group("db", 2, 2, 5432),
        group("worker", 3, 120, 9000),
    ];
    groups.into_iter().flatten().collect()
}

pub fn catalog() -> anyhow::Result<Catalog> {
    let origin = Name::from_ascii("consul.")?;
    let mut zone: InMemoryZoneHandler =
        InMemoryZoneHandler::empty(origin.clone(), ZoneType::Primary, AxfrPolicy::Deny);
    // TTL 0 throughout, as in Consul.
    let mut add = |owner: &str, data: RData| -> anyhow::Result<()> {
        zone.upsert_mut(Record::from_rdata(Name::from_ascii(owner)?, 0, data), 1);
        Ok(())
    };
    let (server, contact) = (
        Name::from_ascii("ns.consul.")?,
        Name::from_ascii("hostmaster.consul.")?,
    );
    add(
        "consul.",
        RData::SOA(SOA::new(server, contact, 1, 3600, 600, 86_400, 0)),
    )?;
    for DemoInstance {
        service,
        tag,
        node,
        address,
        port,
    } in instances()
    {
        let srv = RData::SRV(SRV::new(
            1,
            1,
            port,
            Name::from_ascii(format!("{node}.node.dc1.consul."))?,
        ));
        for domain in ["consul.", "dc1.consul."] {
            add(&format!("{node}.node.{domain}"), address.into())?;
            add(&format!("_{service}._tcp.service.{domain}"), srv.clone())?;
            let tagged = tag.map(|tag| format!("{tag}.{service}"));
            for name in tagged.as_deref().into_iter().chain([service]) {
                add(&format!("{name}.service.{domain}"), address.into())?;
                add(&format!("{name}.service.{domain}"), srv.clone())?;
            }
        }
    }
    let mut catalog = Catalog::new();
    catalog.upsert(origin.into(), vec![Arc::new(zone)]);
    Ok(catalog)
}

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

struct DemoService {
    name: &'static str,
    instances: u8,
    port: u16,
}

const SERVICES: [DemoService; 4] = [
    DemoService {
        name: "consul",
        instances: 3,
        port: 8300,
    },
    DemoService {
        name: "web",
        instances: 3,
        port: 8080,
    },
    DemoService {
        name: "db",
        instances: 2,
        port: 5432,
    },
    // More workers than fit in a UDP reply, to show truncation.
    DemoService {
        name: "worker",
        instances: 120,
        port: 9000,
    },
];

/// Each service has a subnet to itself, and each instance a node.
fn instances() -> Vec<DemoInstance> {
    let mut instances = Vec::new();
    for (subnet, service) in (0_u8..).zip(SERVICES) {
        for number in 1..=service.instances {
            let tag = match (service.name, number) {
                ("db", 1) => Some("primary"),
                ("db", _) => Some("replica"),
                _ => None,
            };
            instances.push(DemoInstance {
                service: service.name,
                tag,
                node: format!("{}-{number}", service.name),
                address: [10, 0, subnet, number].into(),
                port: service.port,
            });
        }
    }
    instances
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
    let server = Name::from_ascii("ns.consul.")?;
    let contact = Name::from_ascii("hostmaster.consul.")?;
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
        let target = Name::from_ascii(format!("{node}.node.dc1.consul."))?;
        let srv = RData::SRV(SRV::new(1, 1, port, target));
        let mut names = vec![service.to_owned()];
        if let Some(tag) = tag {
            names.push(format!("{tag}.{service}"));
        }
        for domain in ["consul.", "dc1.consul."] {
            add(&format!("{node}.node.{domain}"), address.into())?;
            add(&format!("_{service}._tcp.service.{domain}"), srv.clone())?;
            for name in &names {
                add(&format!("{name}.service.{domain}"), address.into())?;
                add(&format!("{name}.service.{domain}"), srv.clone())?;
            }
        }
    }
    let mut catalog = Catalog::new();
    catalog.upsert(origin.into(), vec![Arc::new(zone)]);
    Ok(catalog)
}

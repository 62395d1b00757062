//! A real Consul agent with a catalog of services, and queries for them with Zipf weights.

use anyhow::Result;

use crate::lab::{Core, Lab};
use crate::process::Process;

const SERVICES: usize = 200;
const INSTANCES: u16 = 3;

fn name(service: usize) -> String {
    format!("app-{service}.service.consul")
}

/// Starts the agent and waits until every instance resolves.
pub fn start(lab: &Lab) -> Result<Process> {
    let address = lab.fresh_address();
    let mut config = format!(
        "disable_update_check = true
log_level = \"err\"
node_name = \"bench\"
bind_addr = \"127.0.0.1\"
connect {{ enabled = false }}
ports {{ dns = {} }}
",
        address.port()
    );
    for service in 0..SERVICES {
        for instance in 1..=INSTANCES {
            config += &format!(
                "services {{ id = \"app-{service}-{instance}\", name = \"app-{service}\", \
                 address = \"10.0.{service}.{instance}\", port = 80 }}\n"
            );
        }
    }
    let mut command = lab.command(Core::Any, "consul");
    command.args(["agent", "-dev", "-config-file"]);
    command.arg(lab.write("consul.hcl", &config)?);
    let mut consul = lab.serve("consul", command, address)?;
    for service in 0..SERVICES {
        consul.await_answer(&name(service), INSTANCES)?;
    }
    Ok(consul)
}

/// Names in which the service of rank k has weight 1/k, the same in every run.
pub fn zipf_names() -> impl Iterator<Item = String> {
    let mut total = 0.0;
    let bounds: Vec<f64> = (1..=SERVICES)
        .map(|rank| {
            total += 1.0 / rank as f64;
            total
        })
        .collect();
    let mut state = 1_u64;
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let draw = (state >> 32) as f64 / (1_u64 << 32) as f64 * total;
        name(bounds.partition_point(|bound| *bound < draw))
    })
}

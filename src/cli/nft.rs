use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, bail};

use crate::{
    admin::socket,
    config::{BackendSpec, Config, Source},
    firewall::{
        self, Expected::Anything, HANDOVER, Nft, Surroundings, TableMode, TablePlan, flows,
    },
    host::{
        LocalAddresses,
        sockets::{self, Listener},
    },
    policy::ZoneKind,
};

#[derive(Debug, clap::Args)]
pub struct NftArgs {
    #[command(subcommand)]
    action: NftCommand,
}

#[derive(Debug, clap::Subcommand)]
enum NftCommand {
    /// Print the rules that the configuration asks for. Needs no root and changes nothing
    Show {
        /// Print the rules of `bypass` instead
        #[arg(long)]
        bypass: bool,
        /// Print the transaction that is given to nft
        #[arg(long)]
        json: bool,
    },
    /// Install the table, replacing the one there or a bypass
    Apply,
    /// Remove the table, or a bypass
    Remove,
    /// Redirect port 53 to the local Consul, for clients in server.allow, until `nft remove`, `nft apply`
    /// or, with nftables.enabled, the next `run`
    Bypass,
}

pub async fn execute(source: Source, args: NftArgs) -> anyhow::Result<ExitCode> {
    let config = match source.load() {
        // A typo may be the very reason that a table was left behind.
        Err(_) if matches!(args.action, NftCommand::Remove) => match source.load_last_good() {
            Ok(Some(saved)) => saved.config,
            _ => Config::default(),
        },
        loaded => loaded?,
    };
    let nft = Nft::new(&config.nftables);
    let report = match args.action {
        NftCommand::Show { bypass, json } => show(&config, &nft, bypass, json).await?,
        NftCommand::Apply => apply(&config, &nft).await?,
        NftCommand::Remove => remove(&config, &nft).await?,
        NftCommand::Bypass => bypass(&config, &nft).await?,
    };
    writeln!(io::stdout(), "{}", report.trim_end())?;
    Ok(ExitCode::SUCCESS)
}

async fn show(config: &Config, nft: &Nft, bypass: bool, json: bool) -> anyhow::Result<String> {
    let table = if bypass {
        firewall::bypass(config, consul_port(config)?)
    } else {
        // Without root, other tables cannot be read.
        let surroundings = Surroundings::read(nft, config).await.unwrap_or_default();
        TablePlan::new(config, &surroundings).serving
    };
    if !config.nftables.enabled && !bypass {
        eprintln!("note: nftables.enabled is false, so `dnsgate run` does not install this table");
    }
    Ok(if json {
        format!("{:#}", table.replacement(Anything))
    } else {
        table.to_string()
    })
}

async fn apply(config: &Config, nft: &Nft) -> anyhow::Result<String> {
    let surroundings = Surroundings::read(nft, config).await?;
    let plan = TablePlan::new(config, &surroundings);
    let old = nft.ours().await?;
    let is_bypassed = old
        .as_ref()
        .is_some_and(|old| old.mode() == TableMode::Bypass);
    let displaces_a_server = surroundings.has_other_server && plan.serving != plan.standby;
    if is_bypassed || displaces_a_server {
        let is_ready = match socket::ControlClient::new(&config.admin.socket)
            .status()
            .await
        {
            Ok(status) => status.ready,
            // A gateway may run without its control socket.
            Err(_) => gateway_port_is_open(config, &sockets::listeners()?),
        };
        if !is_ready {
            bail!(
                "the table would take port 53 from what serves it now, and the gateway is not ready, so nothing \
                 was changed; see `dnsgate status`"
            );
        }
    }
    if plan.needs_handover(old.as_ref()) {
        nft.install(&plan.handover, Anything).await?;
        tokio::time::sleep(HANDOVER).await;
        flows::move_to_gateway(config, &surroundings, old.as_ref()).await;
        nft.install(&plan.serving, Anything).await?;
    } else {
        nft.install(&plan.serving, Anything).await?;
        flows::move_to_gateway(config, &surroundings, old.as_ref()).await;
    }
    Ok("installed table inet dnsgate".into())
}

async fn remove(config: &Config, nft: &Nft) -> anyhow::Result<String> {
    let Some(found) = nft.ours().await? else {
        return Ok("there is no table inet dnsgate".into());
    };
    nft.remove(Anything).await?;
    let surroundings = Surroundings::read(nft, config).await?;
    if !surroundings.has_other_server {
        flows::move_to_gateway(config, &surroundings, Some(&found)).await;
    } else if found.takes_traffic() {
        flows::move_off_gateway(config).await;
    }
    if config.nftables.enabled && gateway_port_is_open(config, &sockets::listeners()?) {
        eprintln!(
            "note: a running gateway puts its table back; set nftables.enabled = false and reload to end that"
        );
    }
    Ok(match found.mode() {
        TableMode::Bypass => "removed table inet dnsgate, a bypass".into(),
        _ => "removed table inet dnsgate".into(),
    })
}

async fn bypass(config: &Config, nft: &Nft) -> anyhow::Result<String> {
    let port = consul_port(config)?;
    let listeners = sockets::listeners().context("cannot list this host's sockets")?;
    let on_port: Vec<_> = listeners
        .iter()
        .map(|listener| listener.address)
        .filter(|address| address.port() == port)
        .collect();
    if on_port.iter().all(|address| address.ip().is_loopback()) {
        let problem = match on_port.first() {
            Some(address) => format!(
                "Consul listens only on {address}, which a redirect from another host cannot reach; \
                 set addresses.dns to \"0.0.0.0\" in Consul's configuration"
            ),
            None => format!("nothing on this host listens on port {port}; start Consul"),
        };
        if gateway_port_is_open(config, &listeners) {
            bail!(
                "a bypass would cut off the DNS that is being served, so nothing was changed: {problem}"
            );
        }
        eprintln!("warning: {problem}");
    }
    nft.install(&firewall::bypass(config, port), Anything)
        .await?;
    flows::move_off_gateway(config).await;
    let end = if config.nftables.enabled {
        "the next `dnsgate run` or `dnsgate nft apply`"
    } else {
        "`dnsgate nft remove` (nftables.enabled is false, so `dnsgate run` leaves it alone)"
    };
    Ok(format!(
        "DNS from server.allow goes straight to Consul on port {port}, until {end}"
    ))
}

fn gateway_port_is_open(config: &Config, listeners: &[Listener]) -> bool {
    config
        .server
        .listen
        .iter()
        .any(|&address| listeners.iter().any(|listener| listener.overlaps(address)))
}

/// The DNS port of the Consul backend on this host, or else of the first backend, since agents usually share a port.
fn consul_port(config: &Config) -> anyhow::Result<u16> {
    let local = LocalAddresses::read().unwrap_or_default();
    let backends: Vec<_> = config
        .zones
        .iter()
        .filter(|zone| zone.kind == ZoneKind::Consul)
        .flat_map(|zone| &zone.backends)
        .collect();
    let on_this_host = backends.iter().find(|backend| match backend {
        BackendSpec::Address { ip, .. } => local.contains(*ip),
        BackendSpec::Host { .. } => false,
    });
    let Some(backend) = on_this_host.or(backends.first()) else {
        bail!("no zone has a Consul backend to bypass to");
    };
    Ok(backend.port().unwrap_or(ZoneKind::Consul.default_port()))
}

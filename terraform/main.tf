# The whole system: Consul servers with dnsgate on each, the load balancer, and Cloud DNS.

locals {
  domain          = trimsuffix(lower(var.domain), ".")
  server_tag      = "${var.name}-server"
  tls_server_name = "server.${var.datacenter}.${local.domain}"
  publish_api     = length(var.client_ranges.api) > 0
}

module "node" {
  source = "./modules/node"

  project_id = var.project_id
  region     = var.region
  zones      = var.zones
  name       = var.name
  labels     = var.labels

  machine    = var.machine
  data_disks = { (local.data_device) = var.data_disk }
  tags       = [local.server_tag]

  packages      = var.packages
  secrets       = var.secrets
  project_roles = { auto-join = google_project_iam_custom_role.auto_join.name }
  boot          = { files = local.boot_files, steps = ["mount-data-disk", "set-up-consul"] }

  # Consul's RPC port is open with or without dnsgate, a leader or a valid certificate.
  autohealing_tcp_port = local.ports.server

  frontend         = module.load_balancer.frontend
  rewrite_source   = var.rewrite_source
  dnsgate_settings = var.dnsgate_settings
  zone = {
    domain     = local.domain
    datacenter = var.datacenter
    backends   = ["127.0.0.1:${local.ports.dns}"]
    api = {
      url             = "https://127.0.0.1:${local.ports.https}"
      tls_server_name = local.tls_server_name
    }
  }

  network            = var.network
  subnetwork         = var.subnetwork
  grant_network_user = var.grant_network_user
  cloud_nat          = var.cloud_nat
  client_ranges      = var.client_ranges
  firewall_rules = {
    members = {
      description  = "Consul's ports between its servers"
      from_members = true
      ports = {
        tcp = [local.ports.server, local.ports.serf_lan, local.ports.serf_wan, local.ports.https, local.ports.dns]
        udp = [local.ports.serf_lan, local.ports.serf_wan, local.ports.dns]
      }
    }
    agents = {
      description = "RPC and gossip from Consul client agents"
      ranges      = var.client_ranges.agents
      ports       = { tcp = [local.ports.server, local.ports.serf_lan], udp = [local.ports.serf_lan] }
    }
    api = {
      description = "Consul's HTTPS API, and its health check"
      ranges      = var.client_ranges.api
      from_probes = local.publish_api
      ports       = { tcp = [local.ports.https] }
    }
  }
}

module "load_balancer" {
  source = "./modules/load-balancer"

  name            = var.name
  project_id      = var.project_id
  region          = var.region
  subnetwork      = var.subnetwork
  address         = var.address
  instance_group  = google_compute_region_instance_group_manager.servers.instance_group
  drain_seconds   = var.drain_seconds
  consul_api_port = local.publish_api ? local.ports.https : null
  labels          = var.labels
}

module "cloud_dns" {
  source = "./modules/cloud-dns"

  name           = var.name
  network        = var.network
  domain         = var.forward_datacenter_only ? "${var.datacenter}.${local.domain}" : local.domain
  target_address = module.load_balancer.address
  peer_networks  = var.peer_networks
  labels         = var.labels
}

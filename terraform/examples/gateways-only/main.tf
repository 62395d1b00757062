# Gateways in an existing VPC, in front of an existing Consul.

provider "google" {}

locals {
  api_ports = var.consul_api == null ? [] : [regex(":(\\d+)/?$", var.consul_api.url)[0]]
}

module "gateways" {
  source = "../../modules/gateways"

  project_id = var.project_id
  region     = var.region
  zones      = var.zones
  network    = var.network
  subnetwork = var.subnetwork

  package    = var.dnsgate_deb
  frontend   = module.load_balancer.frontend
  backends   = var.consul.addresses
  datacenter = var.consul.datacenter
  consul_api = var.consul_api
  secrets    = var.secrets

  grant_network_user = var.grant_network_user
  wait_for_instances = true
}

module "load_balancer" {
  source = "../../modules/load-balancer"

  project_id     = var.project_id
  region         = var.region
  subnetwork     = var.subnetwork
  instance_group = module.gateways.instance_group
}

module "cloud_dns" {
  source = "../../modules/cloud-dns"

  network        = var.network
  target_address = module.load_balancer.address
}

resource "google_compute_firewall" "gateways_to_consul" {
  # In a Shared VPC, that is the host project.
  project                 = regex("projects/([^/]+)/", var.network)[0]
  name                    = "dnsgate-to-consul"
  network                 = var.network
  source_service_accounts = [module.gateways.service_account]
  target_service_accounts = [var.consul.service_account]

  dynamic "allow" {
    for_each = { tcp = concat(["8600"], local.api_ports), udp = ["8600"] }
    content {
      protocol = allow.key
      ports    = allow.value
    }
  }
}

# Gateways in an existing VPC, in front of an existing Consul.

provider "google" {}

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
  project                 = var.project_id
  name                    = "dnsgate-to-consul"
  network                 = var.network
  source_service_accounts = [module.gateways.service_account]
  target_service_accounts = [var.consul.service_account]

  dynamic "allow" {
    for_each = ["tcp", "udp"]
    content {
      protocol = allow.value
      ports    = [8600]
    }
  }
}

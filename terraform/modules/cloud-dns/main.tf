# Cloud DNS cannot forward to a load balancer in another VPC, peered or not. So the forwarding
# zone sits in the load balancer's VPC, and every other VPC gets a peering zone that points at it.

locals {
  dns_name        = "${trimsuffix(lower(var.domain), ".")}."
  network_pattern = "projects/(?P<project>[^/]+)/global/networks/(?P<name>[^/]+)$"
  network_format  = "https://www.googleapis.com/compute/v1/projects/%s/global/networks/%s"

  network     = regex(local.network_pattern, var.network)
  network_url = format(local.network_format, local.network.project, local.network.name)
}

resource "google_dns_managed_zone" "forwarding" {
  project     = local.network.project
  name        = var.name
  dns_name    = local.dns_name
  description = "Forwards ${local.dns_name} to dnsgate"
  visibility  = "private"
  labels      = var.labels

  private_visibility_config {
    networks {
      network_url = local.network_url
    }
  }

  forwarding_config {
    target_name_servers {
      ipv4_address = var.target_address
      # Standard routing would send to the internet for an address outside RFC 1918.
      forwarding_path = "private"
    }
  }
}

resource "google_dns_managed_zone" "peering" {
  for_each = { for name, network in var.peer_networks : name => regex(local.network_pattern, network) }

  project     = each.value.project
  name        = "${var.name}-${each.key}"
  dns_name    = google_dns_managed_zone.forwarding.dns_name
  description = "Resolves ${local.dns_name} through the VPC of dnsgate"
  visibility  = "private"
  labels      = var.labels

  private_visibility_config {
    networks {
      network_url = format(local.network_format, each.value.project, each.value.name)
    }
  }

  peering_config {
    target_network {
      network_url = local.network_url
    }
  }
}

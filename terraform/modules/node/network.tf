locals {
  # In a Shared VPC, firewall rules and routers belong to the host project.
  network_project = regex("projects/([^/]+)/", var.network)[0]

  cloud_dns_ranges = ["35.199.192.0/19"]
  probe_ranges     = ["35.191.0.0/16", "130.211.0.0/22"]

  dns_ports   = { tcp = [53], udp = [53] }
  admin_ports = { tcp = [local.admin_port] }
  probe_ports = { tcp = concat([local.admin_port], local.autohealing_tcp_ports) }

  own_rules = {
    cloud-dns   = { description = "Queries forwarded by Cloud DNS", ports = local.dns_ports, ranges = local.cloud_dns_ranges }
    dns-clients = { description = "Queries from named clients", ports = local.dns_ports, ranges = var.client_ranges.dns }
    probes      = { description = "Health checks", ports = local.probe_ports, ranges = local.probe_ranges }
    prometheus  = { description = "Scrapes of /metrics", ports = local.admin_ports, ranges = var.client_ranges.prometheus }
  }

  firewall_rules = merge(
    { for name, rule in local.own_rules : name => merge(rule, { from_members = false }) },
    { for name, rule in var.firewall_rules : name => merge(rule, { ranges = concat(rule.ranges, rule.from_probes ? local.probe_ranges : []) }) },
  )
}

resource "google_compute_firewall" "this" {
  # Google reads a rule with no source as a rule for 0.0.0.0/0.
  for_each = { for name, rule in local.firewall_rules : name => rule if rule.from_members || length(rule.ranges) > 0 }

  project                 = local.network_project
  name                    = "${var.name}-${each.key}"
  description             = each.value.description
  network                 = var.network
  direction               = "INGRESS"
  source_ranges           = each.value.from_members ? null : each.value.ranges
  source_service_accounts = each.value.from_members ? [google_service_account.this.email] : null
  target_service_accounts = [google_service_account.this.email]

  dynamic "allow" {
    for_each = each.value.ports
    content {
      protocol = allow.key
      ports    = allow.value
    }
  }
}

resource "google_compute_router" "this" {
  count = var.cloud_nat ? 1 : 0

  project = local.network_project
  region  = var.region
  name    = var.name
  network = var.network
}

resource "google_compute_router_nat" "this" {
  count = var.cloud_nat ? 1 : 0

  project                            = local.network_project
  region                             = var.region
  name                               = var.name
  router                             = google_compute_router.this[0].name
  nat_ip_allocate_option             = "AUTO_ONLY"
  source_subnetwork_ip_ranges_to_nat = "LIST_OF_SUBNETWORKS"

  subnetwork {
    name                    = var.subnetwork
    source_ip_ranges_to_nat = ["PRIMARY_IP_RANGE"]
  }
}

# Renders /etc/dnsgate/dnsgate.toml.

locals {
  domain = trimsuffix(lower(var.zone.domain), ".")

  managed_dnsgate_keys = {
    server   = ["listen", "allow", "drain"]
    admin    = ["listen", "allow"]
    nftables = ["rewrite_source"]
    zone     = ["name", "kind", "backends"]
  }

  dnsgate_defaults = {
    server = {
      # A VM that asks its own load balancer address does so from that address.
      allow = distinct(concat(["127.0.0.0/8", "::1/128", "${var.frontend.address}/32"], local.cloud_dns_ranges, var.client_ranges.dns))
      drain = "${var.frontend.drain_seconds}s"
      # dnsgate reports a missing route to rewrite_source or to these.
      vips = var.rewrite_source ? null : [var.frontend.address]
    }
    admin = {
      listen = "0.0.0.0:${local.admin_port}"
      allow  = distinct(concat(["127.0.0.0/8"], local.probe_ranges, var.client_ranges.prometheus))
    }
    nftables = {
      # The module owns the host, so no other firewall on it needs DNS to be tracked.
      enabled        = true
      notrack        = true
      rewrite_source = var.rewrite_source ? var.frontend.address : null
    }
    zone = {
      name     = local.domain
      kind     = "consul"
      backends = var.zone.backends
      # Naming the datacenter catches an agent that belongs to another one.
      probe = "consul.service.${var.zone.datacenter}.${local.domain}"
    }
    "zone.consul" = {
      # With no API named, nothing has opened the firewall for one.
      enabled         = var.zone.api == null && !can(var.dnsgate_settings["zone.consul"].http) ? false : null
      http            = try(var.zone.api.url, null)
      datacenter      = var.zone.api == null ? null : var.zone.datacenter
      discover        = try(var.zone.api.discover, null)
      tls_server_name = try(var.zone.api.tls_server_name, null)
      token_file      = contains(keys(var.secrets), "dns_token") ? "/etc/dnsgate/consul-token" : null
      ca_file         = contains(keys(var.secrets), "tls_ca") ? "/etc/dnsgate/consul-ca.pem" : null
    }
  }

  # JSON's strings, numbers, bools and arrays are valid TOML.
  dnsgate_lines = {
    for section in setunion(keys(local.dnsgate_defaults), keys(var.dnsgate_settings)) : section => [
      for key, value in merge(try(local.dnsgate_defaults[section], {}), try(var.dnsgate_settings[section], {})) :
      "${key} = ${jsonencode(value)}\n" if value != null
    ]
  }

  dnsgate_config = join("\n", concat(["# Written by the start-up script on every boot. Change it in Terraform.\n"], [
    for section, lines in local.dnsgate_lines :
    "${section == "zone" ? "[[zones]]" : "[${replace(section, "/^zone\\./", "zones.")}]"}\n${join("", lines)}" if length(lines) > 0
  ]))
}

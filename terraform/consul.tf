# Renders Consul's configuration. Boot adds what only the VM may know: its address and the secrets.

locals {
  ports = { server = 8300, serf_lan = 8301, serf_wan = 8302, http = 8500, https = 8501, dns = 8600 }

  consul_config = {
    server             = true
    bootstrap_expect   = var.server_count
    datacenter         = var.datacenter
    primary_datacenter = var.datacenter
    domain             = local.domain
    data_dir           = "/var/lib/consul/data"
    retry_join         = ["provider=gce project_name=${var.project_id} zone_pattern=${var.region}-.* tag_value=${local.server_tag}"]

    # A server that leaves shrinks the Raft peer set, and a cluster stopped that way cannot elect a leader.
    leave_on_terminate      = false
    skip_leave_on_interrupt = true

    # Plain HTTP stays on loopback. Boot opens DNS and HTTPS on the VM's own address too.
    client_addr = "127.0.0.1"
    ports       = local.ports

    # Newer releases prefer a tls block and warn of these names, which every release accepts.
    ca_file                = "/etc/consul.d/tls/ca.pem"
    cert_file              = "/etc/consul.d/tls/certificate.pem"
    key_file               = "/etc/consul.d/tls/key.pem"
    verify_incoming_rpc    = true
    verify_outgoing        = true
    verify_server_hostname = true

    acl = { enabled = true, default_policy = "deny", down_policy = "extend-cache" }
  }

  # Consul merges its files key by key, so consul_settings can change one of these and keep the rest.
  consul_tuning = {
    # Autopilot would otherwise drop a server from Raft while it is being recreated.
    autopilot            = { min_quorum = 3 }
    disable_update_check = true
    dns_config           = { enable_truncate = true }
    performance          = { raft_multiplier = 1 }
    retry_interval       = "5s"
  }

  # By default a server that was off for 7 days refuses to start, even if all of them were. Here a
  # disk only ever returns to its own server, so allow a year. Boot drops this for a Consul without the key.
  consul_rejoin = { server_rejoin_age_max = "8760h" }

  managed_consul_keys = sort(concat(keys(local.consul_config), ["addresses", "advertise_addr", "bind_addr", "encrypt", "node_name", "tls"]))

  boot_files = merge(
    { for name in fileset("${path.module}/boot", "*") : name => file("${path.module}/boot/${name}") },
    {
      "10-server.json"   = jsonencode(merge(local.consul_tuning, local.consul_config))
      "15-rejoin.json"   = jsonencode(local.consul_rejoin)
      "20-settings.json" = jsonencode(var.consul_settings)
      "server.json" = jsonencode({
        certificate_log = local.certificate_log
        data_device     = "/dev/disk/by-id/google-${local.data_device}"
        name            = var.name
        publish_api     = local.publish_api
        snapshots       = var.snapshots == null ? null : { bucket = var.snapshots.bucket, schedule = var.snapshots.schedule, log = local.snapshot_log }
      })
    },
  )
}

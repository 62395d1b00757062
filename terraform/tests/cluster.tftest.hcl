# The root module. A mock accepts what Google's API would refuse, so the API's rules are asserted.

mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = {
      email  = "vm@example-project.iam.gserviceaccount.com"
      member = "serviceAccount:vm@example-project.iam.gserviceaccount.com"
    }
  }

  mock_resource "google_compute_address" {
    defaults = { address = "10.10.0.100" }
  }

  mock_data "google_client_openid_userinfo" {
    defaults = { email = "operator@example.com" }
  }

  mock_resource "google_compute_network" {
    defaults = { id = "projects/example-project/global/networks/main" }
  }

  mock_resource "google_compute_subnetwork" {
    defaults = { id = "projects/example-project/regions/europe-west1/subnetworks/consul" }
  }
}

variables {
  project_id = "example-project"
  region     = "europe-west1"
  network    = "projects/host-project/global/networks/main"
  subnetwork = "projects/host-project/regions/europe-west1/subnetworks/consul"
  zones      = ["europe-west1-b", "europe-west1-c", "europe-west1-d"]

  packages = {
    consul  = { url = "https://packages.example/consul.zip", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" }
    dnsgate = { url = "gs://packages/dnsgate.deb", sha256 = "BBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBB" }
  }
  secrets = {
    gossip_key       = "projects/example-project/secrets/consul-gossip-key"
    management_token = "projects/example-project/secrets/consul-management-token"
    agent_token      = "projects/example-project/secrets/consul-agent-token"
    dns_token        = "projects/example-project/secrets/consul-dns-token"
    tls_ca           = "projects/example-project/secrets/consul-tls-ca"
    tls_certificate  = "projects/example-project/secrets/consul-tls-certificate"
    tls_key          = "projects/example-project/secrets/consul-tls-key"
  }
}

run "defaults" {
  assert {
    condition = [
      google_compute_region_instance_group_manager.servers.target_size,
      length(google_compute_region_instance_group_manager.servers.distribution_policy_zones),
      local.consul_config.bootstrap_expect,
    ] == [3, 3, 3]
    error_message = "Three servers must stand in three zones and wait for each other."
  }

  assert {
    condition = alltrue([
      for policy in [one(google_compute_region_instance_group_manager.servers.update_policy)] :
      policy.replacement_method == "RECREATE" && policy.instance_redistribution_type == "NONE" &&
      policy.max_surge_fixed == 0 && policy.max_unavailable_fixed >= length(var.zones)
    ])
    error_message = "A stateful regional group needs RECREATE, no redistribution, no surge, and max unavailable of at least the zone count."
  }

  assert {
    condition     = one(google_compute_region_instance_group_manager.servers.update_policy).type == "OPPORTUNISTIC"
    error_message = "A proactive update could replace a quorum at once."
  }

  assert {
    condition = (
      one(google_compute_region_instance_group_manager.servers.stateful_disk).delete_rule == "NEVER" &&
      one(google_compute_region_instance_group_manager.servers.stateful_internal_ip).interface_name == "nic0"
    )
    error_message = "The data disk and the internal address must survive recreation."
  }

  assert {
    condition = (
      [one(google_compute_region_instance_group_manager.servers.stateful_disk).device_name] == module.node.data_devices &&
      jsondecode(local.boot_files["server.json"]).data_device == "/dev/disk/by-id/google-${one(module.node.data_devices)}"
    )
    error_message = "The stateful disk must name a disk of the template, and boot must mount that one."
  }

  assert {
    condition = alltrue([
      for policy in [one(google_compute_region_instance_group_manager.servers.auto_healing_policies)] :
      policy.health_check == module.node.autohealing.health_check && policy.initial_delay_sec >= 300 && policy.initial_delay_sec <= 3600
    ])
    error_message = "Autohealing must follow the liveness check, after a delay that the API accepts and that boot fits in."
  }

  assert {
    condition     = !local.consul_config.leave_on_terminate && !can(regex("consul leave|\\bnft\\b", join("\n", values(local.boot_files))))
    error_message = "A server must never leave the cluster by itself, and boot must hold no nftables command."
  }

  assert {
    condition = (
      local.consul_config.acl.default_policy == "deny" && local.consul_config.client_addr == "127.0.0.1" &&
      local.consul_config.verify_incoming_rpc && local.consul_config.verify_outgoing && local.consul_config.verify_server_hostname
    )
    error_message = "Consul must deny by default, verify its peers, and keep plain HTTP on loopback."
  }

  assert {
    condition     = output.auto_join == "provider=gce project_name=example-project zone_pattern=europe-west1-.* tag_value=consul-server"
    error_message = "Servers must join by their tag, in their own region."
  }

  assert {
    condition     = google_project_iam_custom_role.auto_join.permissions == toset(["compute.instances.list", "compute.zones.list"])
    error_message = "Auto-join needs two permissions and gets no more."
  }

  assert {
    condition = { for name, rule in module.node.firewall_rules : name => "${join(" ", rule.sources)} > ${join(" ", rule.ports)}" } == {
      cloud-dns = "35.199.192.0/19 > tcp/53 udp/53"
      probes    = "130.211.0.0/22 35.191.0.0/16 > tcp/8300 tcp/9153"
      members   = "${output.service_account} > tcp/8300 tcp/8301 tcp/8302 tcp/8501 tcp/8600 udp/8301 udp/8302 udp/8600"
    }
    error_message = "By default only Cloud DNS, the probes and the other servers get in."
  }

  assert {
    condition     = strcontains(output.dnsgate_config, "rewrite_source = \"${output.address}\"") && strcontains(output.dnsgate_config, "drain = \"15s\"")
    error_message = "dnsgate must be given the load balancer's address and drain time."
  }

  assert {
    condition     = output.dns_name == "consul." && output.consul_api == null && keys(output.backend_services) == ["dns-tcp", "dns-udp"]
    error_message = "By default the whole domain is forwarded, and only DNS is published."
  }

  assert {
    condition     = length(google_storage_bucket_iam_member.snapshots) == 0
    error_message = "Without snapshots no bucket is writable."
  }

  assert {
    condition     = strcontains(output.dnsgate_config, "[nftables]\nenabled = true\nnotrack = true\nrewrite_source = ")
    error_message = "The module owns its hosts, so it keeps the table, with notrack and the source rewrite."
  }

  assert {
    condition     = strcontains(output.dnsgate_config, "http = ") && !can(regex("discover|watch|enabled = false", output.dnsgate_config))
    error_message = "dnsgate must be given Consul's API, and otherwise keep its own defaults."
  }

  assert {
    condition     = module.node.autohealing.asks == "tcp/8300"
    error_message = "A server must be healed on Consul's own port, which needs neither dnsgate nor a quorum."
  }

  assert {
    condition     = can(regex("^consul_auto_join_[0-9a-f]{8}$", google_project_iam_custom_role.auto_join.role_id))
    error_message = "A destroyed role's ID stays reserved, so each deployment needs a random one."
  }

  assert {
    condition     = !google_compute_region_instance_group_manager.servers.wait_for_instances && length(concat(google_monitoring_alert_policy.snapshot_failed, google_monitoring_alert_policy.certificate_expiring)) == 0
    error_message = "By default an apply does not wait, and needs no right to create alerts."
  }
}

run "every_option" {
  variables {
    name                    = "prod-consul"
    server_count            = 5
    datacenter              = "eu1"
    domain                  = "Corp.Internal."
    forward_datacenter_only = true
    drain_seconds           = 30
    snapshots               = { bucket = "backups", schedule = "*-*-* 03:00:00", notification_channels = ["projects/example-project/notificationChannels/1"] }
    rewrite_source          = false
    wait_for_instances      = true
    client_ranges           = { dns = ["10.1.0.0/16"], prometheus = ["10.2.0.0/24"], api = ["10.3.0.0/16"], agents = ["10.4.0.0/16"] }
  }

  assert {
    condition     = google_compute_region_instance_group_manager.servers.target_size == 5 && local.consul_config.bootstrap_expect == 5
    error_message = "The group and Consul must agree on the number of servers."
  }

  assert {
    condition = [for name in ["dns-clients", "prometheus", "api", "agents"] :
      "${join(" ", module.node.firewall_rules[name].sources)} > ${join(" ", module.node.firewall_rules[name].ports)}"
      ] == [
      "10.1.0.0/16 > tcp/53 udp/53",
      "10.2.0.0/24 > tcp/9153",
      "10.3.0.0/16 130.211.0.0/22 35.191.0.0/16 > tcp/8501",
      "10.4.0.0/16 > tcp/8300 tcp/8301 udp/8301",
    ]
    error_message = "Each named range must reach its own ports and no others."
  }

  assert {
    condition     = output.consul_api.url == "https://10.10.0.100:8501" && contains(keys(output.backend_services), "api")
    error_message = "Naming API clients must publish the API on the same address."
  }

  assert {
    condition = output.dns_name == "eu1.corp.internal." && alltrue([
      for line in ["name = \"corp.internal\"", "probe = \"consul.service.eu1.corp.internal\"", "tls_server_name = \"server.eu1.corp.internal\"", "drain = \"30s\""] :
      strcontains(output.dnsgate_config, line)
    ])
    error_message = "The domain and datacenter must reach Cloud DNS and dnsgate, whatever their letter case and final dot."
  }

  assert {
    condition     = can(regex("^[a-zA-Z0-9_.]{3,64}$", google_project_iam_custom_role.auto_join.role_id))
    error_message = "The API refuses a hyphen in a role's ID."
  }

  assert {
    condition     = one(google_storage_bucket_iam_member.snapshots).role == "roles/storage.objectCreator"
    error_message = "Servers may add snapshots and nothing else."
  }

  assert {
    condition     = startswith(google_project_iam_custom_role.auto_join.role_id, "consul_auto_join_")
    error_message = "A role that exists must keep its ID."
  }

  assert {
    condition     = strcontains(output.dnsgate_config, "vips = [\"10.10.0.100\"]") && !strcontains(output.dnsgate_config, "rewrite_source")
    error_message = "Without the rewrite, dnsgate must still report a missing route to the address."
  }

  assert {
    condition = alltrue([
      for group in [google_compute_region_instance_group_manager.servers] : group.wait_for_instances && group.wait_for_instances_status == "STABLE"
    ])
    error_message = "The apply must wait for healthy servers, but not for an update that only replace-servers makes."
  }

  assert {
    condition     = one(one(google_monitoring_alert_policy.certificate_expiring).notification_channels) == one(var.snapshots.notification_channels)
    error_message = "Whoever is told of snapshots must be told of the certificate too."
  }

  assert {
    condition = alltrue([
      for policy in [one(google_monitoring_alert_policy.snapshot_failed)] :
      one(one(policy.conditions).condition_matched_log).filter == "log_id(\"${jsondecode(local.boot_files["server.json"]).snapshots.log}\") AND severity>=ERROR" &&
      one(policy.notification_channels) == one(var.snapshots.notification_channels) && length(one(policy.alert_strategy).notification_rate_limit) == 1
    ])
    error_message = "The alert must match errors in the log that the servers write, with the rate limit that the API demands."
  }
}

run "tells_of_an_expiring_certificate" {
  command = plan

  variables {
    notification_channels = ["projects/example-project/notificationChannels/2"]
  }

  assert {
    condition = length(google_monitoring_alert_policy.snapshot_failed) == 0 && alltrue([
      for policy in [one(google_monitoring_alert_policy.certificate_expiring)] :
      one(one(policy.conditions).condition_matched_log).filter == "log_id(\"${jsondecode(local.boot_files["server.json"]).certificate_log}\") AND severity>=ERROR" &&
      one(policy.notification_channels) == one(var.notification_channels) && length(one(policy.alert_strategy).notification_rate_limit) == 1
    ])
    error_message = "The alert must match errors in the log that the servers write, with or without snapshots."
  }
}

# The state now has five servers.
run "refuses_to_delete_two_servers_at_once" {
  command = plan

  variables {
    name         = "prod-consul"
    server_count = 3
  }

  override_data {
    target = data.google_compute_region_instance_group_manager.before_apply
    values = { target_size = 5 }
  }

  expect_failures = [terraform_data.never_shrinks]
}

run "accepts_three_once_the_others_are_removed" {
  command = plan

  variables {
    name         = "prod-consul"
    server_count = 3
  }

  override_data {
    target = data.google_compute_region_instance_group_manager.before_apply
    values = { target_size = 3 }
  }

  assert {
    condition     = data.google_compute_region_instance_group_manager.before_apply.target_size == google_compute_region_instance_group_manager.servers.target_size
    error_message = "The plan must know the group's size, and leave it as it is."
  }
}

run "refuses_bad_input" {
  command = plan

  variables {
    server_count = 4
    zones        = ["europe-west1-b", "europe-west1-b", "europe-west1-c"]
    data_disk    = { type = "local-ssd" }
    snapshots    = { bucket = "backups", schedule = "0 3 * * *" }
  }

  expect_failures = [var.server_count, var.zones, var.data_disk, var.snapshots]
}

run "refuses_unsafe_input" {
  command = plan

  variables {
    consul_settings = { leave_on_terminate = true }
    zones           = ["europe-west1-b", "europe-west1-c", "europe-west10-a"]
    snapshots       = { bucket = "gs://backups" }
  }

  expect_failures = [var.consul_settings, var.zones, var.snapshots]
}

run "complete_example" {
  command = plan

  module {
    source = "./examples/complete"
  }

  variables {
    consul_zip = { url = "https://packages.example/consul.zip", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" }
    # Any file will do, and this one always exists.
    dnsgate_deb = "main.tf"
  }

  assert {
    condition     = output.consul_api.tls_server_name == "server.dc1.consul"
    error_message = "The example must plan while its network does not exist yet, and publish the API."
  }

  assert {
    condition     = google_storage_bucket_object.dnsgate.name == "dnsgate-${filesha256(var.dnsgate_deb)}.deb" && google_storage_bucket_object.dnsgate.deletion_policy == "ABANDON"
    error_message = "Neither another path nor another deb may delete or overwrite the object that a template names."
  }

  assert {
    condition     = google_storage_bucket.this["packages"].force_destroy && !google_storage_bucket.this["snapshots"].force_destroy
    error_message = "Kept packages must not block a destroy, and a destroy must not delete snapshots."
  }
}

run "complete_example_tells_its_operator" {
  module {
    source = "./examples/complete"
  }

  variables {
    consul_zip  = { url = "https://packages.example/consul.zip", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" }
    dnsgate_deb = "main.tf"
  }

  assert {
    condition     = google_monitoring_notification_channel.email.labels.email_address == "operator@example.com"
    error_message = "With no address given, the example must notify whoever applies it."
  }
}

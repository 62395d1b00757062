# Gateways alone, before an existing Consul.

mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = {
      email  = "vm@example-project.iam.gserviceaccount.com"
      member = "serviceAccount:vm@example-project.iam.gserviceaccount.com"
    }
  }
}

variables {
  zones      = ["europe-west1-b", "europe-west1-c"]
  backends   = ["10.0.0.1", "consul.corp.example:8600"]
  datacenter = "dc1"
  frontend   = { address = "10.10.0.100", drain_seconds = 15 }
  package    = { url = "gs://packages/dnsgate.deb", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" }

  project_id = "example-project"
  region     = "europe-west1"
  network    = "projects/host-project/global/networks/main"
  subnetwork = "projects/host-project/regions/europe-west1/subnetworks/consul"
}

run "gateways" {
  module {
    source = "./modules/gateways"
  }

  variables {
    consul_api = { url = "https://10.0.0.1:8501", tls_server_name = "server.dc1.consul" }
    secrets    = { dns_token = "projects/vault/secrets/token", tls_ca = "projects/vault/secrets/ca" }

    rewrite_source     = false
    wait_for_instances = true
  }

  assert {
    condition = alltrue([
      for group in [google_compute_region_instance_group_manager.this] :
      group.wait_for_instances && group.wait_for_instances_status == "UPDATED" && group.target_size == 3
    ])
    error_message = "The apply must wait for the rollout, and a new group must have gateways to wait for."
  }

  assert {
    condition     = strcontains(output.dnsgate_config, "vips = ") && !can(regex("rewrite_source|watch|discover|enabled = false", output.dnsgate_config))
    error_message = "The rewrite must be optional, and with the API dnsgate must keep its own defaults."
  }

  assert {
    condition = (
      length(google_compute_region_instance_group_manager.this.stateful_disk) == 0 &&
      length(google_compute_region_instance_group_manager.this.stateful_internal_ip) == 0 &&
      google_compute_region_autoscaler.this.target == google_compute_region_instance_group_manager.this.id &&
      one(google_compute_region_autoscaler.this.autoscaling_policy).min_replicas >= 2
    )
    error_message = "The group must be autoscaled, which the API allows only without state."
  }

  assert {
    condition = alltrue([
      for policy in [one(google_compute_region_instance_group_manager.this.update_policy)] :
      policy.max_unavailable_fixed == 0 && policy.max_surge_fixed >= length(var.zones) && policy.replacement_method == "SUBSTITUTE"
    ])
    error_message = "An update must add gateways before it removes any, and the API wants a surge of at least the zone count."
  }

  assert {
    condition     = one(google_compute_region_instance_group_manager.this.auto_healing_policies).health_check == module.node.autohealing.health_check && module.node.autohealing.asks == "/live"
    error_message = "Autohealing must follow /live: on /serving, an outage of Consul would recreate each new VM again and again."
  }

  assert {
    condition     = keys(module.node.firewall_rules) == ["cloud-dns", "probes"] && length(module.node.data_devices) == 0
    error_message = "A lone gateway has no Consul port open and no data disk."
  }

  assert {
    condition = alltrue([
      for line in ["backends = ${jsonencode(var.backends)}", "http = \"https://10.0.0.1:8501\"", "token_file = ", "ca_file = "] :
      strcontains(output.dnsgate_config, line)
    ])
    error_message = "dnsgate must be pointed at the existing agents and their API."
  }
}

run "without_an_api" {
  command = plan

  module {
    source = "./modules/gateways"
  }

  assert {
    condition     = endswith(output.dnsgate_config, "[zones.consul]\nenabled = false\n")
    error_message = "Where the firewall leaves the API closed, dnsgate must not try it."
  }
}

run "with_an_api_in_the_settings" {
  command = plan

  module {
    source = "./modules/gateways"
  }

  variables {
    dnsgate_settings = { "zone.consul" = { http = "http://10.0.0.1:8500" } }
  }

  assert {
    condition     = endswith(output.dnsgate_config, "[zones.consul]\nhttp = \"http://10.0.0.1:8500\"\n")
    error_message = "An API that the settings name must stay in use."
  }
}

run "refuses_bad_input" {
  command = plan

  module {
    source = "./modules/gateways"
  }

  variables {
    zones       = ["europe-west1-b"]
    backends    = ["Consul.Service.Consul.:8600"]
    secrets     = { dns_token = "projects/vault/secrets/token" }
    autoscaling = { min_replicas = 5, max_replicas = 3 }
  }

  expect_failures = [var.zones, var.backends, var.secrets, var.autoscaling]
}

run "gateways_only_example" {
  module {
    source = "./examples/gateways-only"
  }

  override_resource {
    target = module.load_balancer.google_compute_address.this
    values = { address = "10.10.0.77" }
  }

  variables {
    consul      = { addresses = ["10.0.0.1"], datacenter = "dc1", service_account = "consul@example-project.iam.gserviceaccount.com" }
    consul_api  = { url = "https://10.0.0.1:8501" }
    dnsgate_deb = { url = "https://packages.example/dnsgate.deb", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" }
  }

  assert {
    condition     = output.address == "10.10.0.77" && strcontains(output.dnsgate_config, "rewrite_source = \"10.10.0.77\"")
    error_message = "An address that Google picks must reach the gateways that stand behind it."
  }

  assert {
    condition = google_compute_firewall.gateways_to_consul.project == "host-project" && {
      for allow in google_compute_firewall.gateways_to_consul.allow : allow.protocol => join(" ", allow.ports)
    } == { tcp = "8600 8501", udp = "8600" }
    error_message = "The rule belongs to the VPC's project, and must open Consul's DNS and API."
  }
}

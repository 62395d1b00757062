# What servers and lone gateways share: the template, identity, network and rendered files.

mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = {
      email  = "vm@example-project.iam.gserviceaccount.com"
      member = "serviceAccount:vm@example-project.iam.gserviceaccount.com"
    }
  }

  mock_data "google_project" {
    defaults = { number = "1234" }
  }
}

variables {
  project_id = "example-project"
  region     = "europe-west1"
  network    = "projects/host-project/global/networks/main"
  subnetwork = "projects/host-project/regions/europe-west1/subnetworks/consul"
  name       = "twenty-four-characters-x"
  cloud_nat  = true
  machine    = {}
  data_disks = { data = { type = "pd-ssd", size_gb = 50 } }
  tags       = ["server"]
  labels     = {}
  frontend   = { address = "10.10.0.100", drain_seconds = 15 }
  zone       = { domain = "consul", datacenter = "dc1", backends = ["10.0.0.1"] }

  client_ranges    = { dns = ["10.1.0.0/16"], prometheus = ["10.2.0.0/24"] }
  dnsgate_settings = { cache = { size = "1GiB", enabled = true }, server = { workers = 4 }, zone = { min_ttl = "5s" } }
  secrets          = { first = "projects/vault/secrets/one", pinned = "projects/vault/secrets/two/versions/7" }
  packages = {
    dnsgate = { url = "gs://packages/debs/dnsgate_1+b1.deb", sha256 = "BBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBB" }
    other   = { url = "https://packages.example/other.zip", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" }
  }
}

run "node" {
  module {
    source = "./modules/node"
  }

  assert {
    condition     = length(one(google_compute_instance_template.this.network_interface).access_config) == 0
    error_message = "A VM must have no external address."
  }

  assert {
    condition     = alltrue(values(one(google_compute_instance_template.this.shielded_instance_config)))
    error_message = "A VM must have Secure Boot, a vTPM and integrity monitoring."
  }

  assert {
    condition     = [for disk in google_compute_instance_template.this.disk : [disk.boot, disk.auto_delete]] == [[true, true], [false, false]]
    error_message = "The boot disk must go with the VM, and the data disk must not."
  }

  assert {
    condition = (
      length(google_compute_instance_template.this.name_prefix) <= 37 && length(google_service_account.this.account_id) <= 30 &&
      alltrue([for rule in google_compute_firewall.this : can(regex("^[a-z][-a-z0-9]{0,61}[a-z0-9]$", rule.name))])
    )
    error_message = "The longest name must still give names that the API accepts, and a template name that is unique to each change."
  }

  assert {
    condition     = length(google_compute_instance_template.this.metadata["startup-script"]) < 256 * 1024
    error_message = "The API refuses a metadata value over 256 KiB."
  }

  assert {
    condition     = !can(regex("\\bnft\\b|iptables", google_compute_instance_template.this.metadata["startup-script"]))
    error_message = "Boot must leave nftables to dnsgate."
  }

  assert {
    condition = (
      one(google_compute_health_check.live.http_health_check).request_path == "/live" &&
      google_compute_health_check.live.timeout_sec <= google_compute_health_check.live.check_interval_sec &&
      google_compute_health_check.live.unhealthy_threshold <= 10 &&
      google_compute_health_check.live.check_interval_sec * google_compute_health_check.live.unhealthy_threshold >= 300
    )
    error_message = "Autohealing must ask /live, within the API's limits, and wait five minutes before it acts."
  }

  assert {
    condition = (
      one(google_compute_instance_template.this.service_account).email == google_service_account.this.email &&
      [for grant in google_project_iam_member.this : grant.role] == ["roles/logging.logWriter"] &&
      [for grant in google_secret_manager_secret_iam_member.this : "${grant.project}/${grant.secret_id}"] == ["vault/one", "vault/two"] &&
      [for grant in google_storage_bucket_iam_member.packages : "${grant.bucket} ${grant.role}"] == ["packages roles/storage.objectViewer"]
    )
    error_message = "The VMs' own account may write logs, and read the named secrets and the package bucket."
  }

  assert {
    condition = alltrue([
      for rule in google_compute_firewall.this :
      rule.project == "host-project" && length(rule.source_ranges) > 0 &&
      rule.target_service_accounts == toset([google_service_account.this.email]) &&
      alltrue([for allow in rule.allow : length(allow.ports) > 0])
    ])
    error_message = "A rule belongs to the VPC's project, and must name its sources, targets and ports: an empty list means all."
  }

  assert {
    condition     = one(google_compute_router_nat.this).project == "host-project" && one(one(google_compute_router_nat.this).subnetwork).name == var.subnetwork
    error_message = "Cloud NAT must serve this subnetwork alone."
  }

  assert {
    condition = (
      local.boot_settings.packages.dnsgate.url == "https://storage.googleapis.com/packages/debs/dnsgate_1%2Bb1.deb" &&
      local.boot_settings.packages.dnsgate.sha256 == lower(var.packages.dnsgate.sha256) &&
      local.boot_settings.packages.dnsgate.authenticated && !local.boot_settings.packages.other.authenticated
    )
    error_message = "The access token goes to Cloud Storage and to no other download."
  }

  assert {
    condition     = values(local.boot_settings.secrets) == ["projects/vault/secrets/one/versions/latest", "projects/vault/secrets/two/versions/7"]
    error_message = "A secret is read at its latest version unless one is pinned."
  }

  assert {
    condition = alltrue([
      for text in [
        "[admin]\nallow = [\"127.0.0.0/8\",\"35.191.0.0/16\",\"130.211.0.0/22\",\"10.2.0.0/24\"]\nlisten = \"0.0.0.0:9153\"\n",
        "[cache]\nenabled = true\nsize = \"1GiB\"\n",
        "\"35.199.192.0/19\",\"10.1.0.0/16\"]\ndrain = \"15s\"\nworkers = 4\n",
        "kind = \"consul\"\nmin_ttl = \"5s\"\n",
      ] : strcontains(output.dnsgate_config, text)
    ])
    error_message = "dnsgate's allow lists must match the firewall, and further settings must join the module's own."
  }

  assert {
    condition     = google_compute_instance_template.this.disk[0].source_image == "debian-cloud/debian-13"
    error_message = "The default machine must get the x86 image."
  }

  assert {
    condition     = google_compute_instance_template.this.disk[*].disk_type == tolist(["pd-balanced", "pd-ssd"]) && length(google_compute_subnetwork_iam_member.network_user) == 0
    error_message = "By default the disks are Persistent Disks, and the host project's policy is left alone."
  }
}

run "shared_vpc_and_hyperdisk" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    grant_network_user = true
    machine            = { type = "n4-standard-2" }
    data_disks         = { data = { size_gb = 50 } }
  }

  assert {
    condition = [for grant in google_compute_subnetwork_iam_member.network_user : "${grant.project}/${grant.subnetwork} ${grant.role} ${grant.member}"] == [
      "host-project/consul roles/compute.networkUser serviceAccount:1234@cloudservices.gserviceaccount.com"
    ]
    error_message = "The service agent that creates the VMs must be able to use the host project's subnetwork."
  }

  assert {
    condition     = google_compute_instance_template.this.disk[*].disk_type == tolist(["hyperdisk-balanced", "hyperdisk-balanced"])
    error_message = "A machine that takes no Persistent Disk must get Hyperdisks."
  }
}

run "arm" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    machine = { type = "t2a-standard-2" }
  }

  assert {
    condition     = google_compute_instance_template.this.disk[0].source_image == "debian-cloud/debian-13-arm64"
    error_message = "An Arm machine must get an Arm image."
  }
}

run "refuses_an_x86_image_on_arm" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    machine    = { type = "c4a-standard-2", image = "debian-cloud/debian-12" }
    data_disks = {}
  }

  expect_failures = [google_compute_instance_template.this]
}

run "refuses_an_x86_package_on_arm" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    machine  = { type = "t2a-standard-2" }
    packages = { dnsgate = { url = "gs://packages/dnsgate_amd64.deb", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" } }
  }

  expect_failures = [google_compute_instance_template.this]
}

run "refuses_an_arm_image_on_x86" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    machine = { type = "t2d-standard-2", image = "debian-cloud/debian-13-arm64" }
  }

  expect_failures = [google_compute_instance_template.this]
}

run "refuses_a_disk_that_the_machine_cannot_attach" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    machine = { type = "c4a-standard-2" }
  }

  expect_failures = [google_compute_instance_template.this]
}

run "refuses_bad_input" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    name             = "Consul_1"
    network          = "default"
    subnetwork       = "projects/host-project/regions/us-east1/subnetworks/consul"
    machine          = { boot_disk_gb = 5 }
    packages         = { dnsgate = { url = "https://packages.example/dnsgate.deb", sha256 = "" } }
    secrets          = { gossip_key = "a key in place of its name" }
    client_ranges    = { dns = ["0.0.0.0/0"], prometheus = [] }
    zone             = { domain = "consul", datacenter = "dc 1", backends = ["10.0.0.1"] }
    dnsgate_settings = { nftables = { rewrite_source = "10.0.0.9" } }
  }

  expect_failures = [var.name, var.network, var.subnetwork, var.machine, var.packages, var.secrets, var.client_ranges, var.zone, var.dnsgate_settings]
}

run "refuses_mistyped_input" {
  command = plan

  module {
    source = "./modules/node"
  }

  variables {
    packages         = { dnsgate = { url = "http://packages.example/dnsgate.deb", sha256 = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa" } }
    client_ranges    = { dns = [], prometheus = ["10.2.0.1/24"] }
    zone             = { domain = ".consul", datacenter = "dc1", backends = ["10.0.0.1"] }
    dnsgate_settings = { workers = 4 }
  }

  expect_failures = [var.packages, var.client_ranges, var.zone, var.dnsgate_settings]
}

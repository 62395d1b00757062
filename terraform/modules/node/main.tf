# What a Consul server and a lone gateway have in common: the instance template, and all that
# must exist before a VM can boot from it. Internal: call the root module or `gateways`.

locals {
  admin_port            = 9153
  autohealing_tcp_ports = var.autohealing_tcp_port == null ? [] : [var.autohealing_tcp_port]

  # The Arm series end in "a" (T2A, C4A, N4A), but for A4X.
  is_arm = can(regex("^([a-z][0-9]+a|a4x)-", var.machine.type))
  image  = coalesce(var.machine.image, local.is_arm ? "debian-cloud/debian-13-arm64" : "debian-cloud/debian-13")

  # Only a name can show the architecture. Google's Debian and Ubuntu images for Arm all have it in theirs.
  other_architecture = local.is_arm ? "amd64|x86[-_]64" : "arm64|aarch64"
  wrong_architecture = distinct(concat(
    [for name in concat([local.image], values(var.packages)[*].url) : name if can(regex(local.other_architecture, basename(name)))],
    local.is_arm && can(regex("(debian|ubuntu-os)-cloud/", local.image)) && !strcontains(local.image, "arm64") ? [local.image] : [],
  ))

  # The fourth-generation series (N4, C4, C4A, M4 and so on) take no Persistent Disk.
  needs_hyperdisk = can(regex("^[a-z]4[a-z]?-", var.machine.type))
  boot_disk_type  = coalesce(var.machine.boot_disk_type, local.needs_hyperdisk ? "hyperdisk-balanced" : "pd-balanced")
  data_disk_types = {
    for name, disk in var.data_disks : name => coalesce(disk.type, local.needs_hyperdisk ? "hyperdisk-balanced" : "pd-ssd")
  }
}

resource "google_compute_instance_template" "this" {
  project      = var.project_id
  region       = var.region
  name_prefix  = "${var.name}-"
  machine_type = var.machine.type
  tags         = var.tags
  labels       = var.labels

  disk {
    boot         = true
    auto_delete  = true
    source_image = local.image
    disk_size_gb = var.machine.boot_disk_gb
    disk_type    = local.boot_disk_type
    labels       = var.labels
  }

  dynamic "disk" {
    for_each = var.data_disks
    content {
      boot         = false
      auto_delete  = false
      device_name  = disk.key
      disk_size_gb = disk.value.size_gb
      disk_type    = local.data_disk_types[disk.key]
      labels       = var.labels
    }
  }

  # No access_config, so no external address.
  network_interface {
    subnetwork = var.subnetwork
  }

  service_account {
    email = google_service_account.this.email
    # Secret Manager has no narrower scope; IAM sets the limits.
    scopes = ["cloud-platform"]
  }

  shielded_instance_config {
    enable_secure_boot          = true
    enable_vtpm                 = true
    enable_integrity_monitoring = true
  }

  metadata = {
    startup-script         = local.startup_script
    enable-oslogin         = "TRUE"
    block-project-ssh-keys = "TRUE"
  }

  lifecycle {
    create_before_destroy = true

    # Google accepts such a template, and then creates no VM from it.
    precondition {
      condition = !local.needs_hyperdisk || alltrue([
        for type in concat([local.boot_disk_type], values(local.data_disk_types)) : startswith(type, "hyperdisk-")
      ])
      error_message = "${var.machine.type} takes no pd-* disk: leave machine.boot_disk_type and data_disk.type unset, or name a hyperdisk-* type."
    }

    precondition {
      condition     = length(local.wrong_architecture) == 0
      error_message = <<-TEXT
        ${var.machine.type} is an ${local.is_arm ? "arm64" : "amd64"} machine, and cannot run ${join(" or ", local.wrong_architecture)}.
        Leave machine.image unset, and give packages of that architecture. packaging/build makes the deb for the machine that runs it.
      TEXT
    }
  }
}

# Slow on purpose: failing it recreates the VM, and with one VM a zone nothing stops the group
# from recreating all of them at once. So the check must pass through any outage of Consul's quorum.
# That rules out /serving, which a VM created during an outage would fail until it was recreated again.
resource "google_compute_health_check" "live" {
  project             = var.project_id
  name                = "${var.name}-live"
  check_interval_sec  = 30
  timeout_sec         = 10
  healthy_threshold   = 1
  unhealthy_threshold = 10

  dynamic "http_health_check" {
    for_each = var.autohealing_tcp_port == null ? [local.admin_port] : []
    content {
      port         = http_health_check.value
      request_path = "/live"
    }
  }

  dynamic "tcp_health_check" {
    for_each = local.autohealing_tcp_ports
    content {
      port = tcp_health_check.value
    }
  }

  log_config {
    enable = true
  }

  # A running group follows a change of port at once, so the port must be open first.
  depends_on = [google_compute_firewall.this]
}

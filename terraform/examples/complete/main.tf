# From an empty project to `dig web.service.consul` on any VM of a new VPC.

provider "google" {
  project = var.project_id
  region  = var.region
}

resource "google_project_service" "this" {
  for_each = toset(["cloudresourcemanager", "compute", "dns", "iam", "logging", "monitoring", "secretmanager", "storage"])

  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false
}

resource "google_compute_network" "this" {
  name                    = "main"
  auto_create_subnetworks = false
  # A peered VPC's queries from another region need it.
  routing_mode = "GLOBAL"

  depends_on = [google_project_service.this]
}

resource "google_compute_subnetwork" "this" {
  for_each = { consul = "10.10.0.0/24", workloads = "10.20.0.0/20" }

  name                     = each.key
  network                  = google_compute_network.this.id
  ip_cidr_range            = each.value
  private_ip_google_access = true
}

resource "google_storage_bucket" "this" {
  for_each = toset(["packages", "snapshots"])

  name                        = "${var.project_id}-consul-${each.key}"
  location                    = var.region
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
  # A destroy takes the kept packages with it, but never a snapshot.
  force_destroy = each.key == "packages"

  dynamic "lifecycle_rule" {
    for_each = each.key == "snapshots" ? [30] : []
    content {
      action {
        type = "Delete"
      }
      condition {
        age = lifecycle_rule.value
      }
    }
  }

  depends_on = [google_project_service.this]
}

locals {
  deb_sha256 = filesha256(var.dnsgate_deb)
}

# A name always holds the same bytes and is never deleted, so every template finds its package.
resource "google_storage_bucket_object" "dnsgate" {
  bucket          = google_storage_bucket.this["packages"].name
  name            = "dnsgate-${local.deb_sha256}.deb"
  source          = var.dnsgate_deb
  deletion_policy = "ABANDON"
}

data "google_client_openid_userinfo" "operator" {
  count = var.alert_email == null ? 1 : 0
}

resource "google_monitoring_notification_channel" "email" {
  display_name = "Consul's operators"
  type         = "email"
  labels       = { email_address = coalesce(var.alert_email, one(data.google_client_openid_userinfo.operator[*].email)) }

  depends_on = [google_project_service.this]
}

module "consul" {
  source = "../.."

  project_id = var.project_id
  region     = var.region
  zones      = var.zones
  network    = google_compute_network.this.id
  subnetwork = google_compute_subnetwork.this["consul"].id
  secrets    = var.secrets

  packages = {
    consul = var.consul_zip
    dnsgate = {
      url    = "gs://${google_storage_bucket_object.dnsgate.bucket}/${google_storage_bucket_object.dnsgate.name}"
      sha256 = local.deb_sha256
    }
  }

  client_ranges = { api = [google_compute_subnetwork.this["workloads"].ip_cidr_range] }
  snapshots     = { bucket = google_storage_bucket.this["snapshots"].name }

  notification_channels = [google_monitoring_notification_channel.email.name]
  wait_for_instances    = true

  depends_on = [google_project_service.this]
}

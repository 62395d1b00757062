locals {
  data_device = "consul-data"
}

resource "google_compute_region_instance_group_manager" "servers" {
  project                          = var.project_id
  region                           = var.region
  name                             = var.name
  base_instance_name               = var.name
  target_size                      = var.server_count
  distribution_policy_zones        = var.zones
  distribution_policy_target_shape = "EVEN"

  version {
    instance_template = module.node.instance_template
  }

  stateful_disk {
    device_name = local.data_device
    delete_rule = "NEVER"
  }

  # Kept across recreation. Released with the server, or it would block deleting the subnetwork.
  stateful_internal_ip {
    interface_name = "nic0"
    delete_rule    = "ON_PERMANENT_INSTANCE_DELETION"
  }

  # The least that a regional group may take down at once is one VM in every zone, which is a
  # quorum. So the group updates nothing by itself, and scripts/replace-servers goes one by one.
  update_policy {
    type                         = "OPPORTUNISTIC"
    minimal_action               = "REPLACE"
    replacement_method           = "RECREATE"
    instance_redistribution_type = "NONE"
    max_surge_fixed              = 0
    max_unavailable_fixed        = length(var.zones)
  }

  # Terraform deletes a superseded template, so a repair must not ask for it.
  instance_lifecycle_policy {
    force_update_on_repair = "YES"
  }

  auto_healing_policies {
    health_check      = module.node.autohealing.health_check
    initial_delay_sec = module.node.autohealing.initial_delay_sec
  }
}

resource "google_project_iam_custom_role" "auto_join" {
  project     = var.project_id
  role_id     = "${replace(var.name, "-", "_")}_auto_join"
  title       = "Consul auto-join for ${var.name}"
  description = "The two calls by which Consul finds its servers"
  permissions = ["compute.instances.list", "compute.zones.list"]
}

# A server can add a snapshot, but not read, replace or delete one.
resource "google_storage_bucket_iam_member" "snapshots" {
  count = var.snapshots == null ? 0 : 1

  bucket = var.snapshots.bucket
  role   = "roles/storage.objectCreator"
  member = module.node.service_account.member
}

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

  # A VM is stable once it has passed the autohealing check. UPDATED would never come: see update_policy.
  wait_for_instances        = var.wait_for_instances
  wait_for_instances_status = "STABLE"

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

locals {
  # Unknown until the group exists. Through a local, the read below need not wait for the group's pending changes.
  existing_group = basename(google_compute_region_instance_group_manager.servers.self_link)
}

data "google_compute_region_instance_group_manager" "before_apply" {
  project = var.project_id
  region  = var.region
  name    = local.existing_group
}

# A group shrinks all at once, by VMs of its own choice and with no look at Raft.
resource "terraform_data" "never_shrinks" {
  lifecycle {
    precondition {
      condition     = data.google_compute_region_instance_group_manager.before_apply.target_size <= var.server_count
      error_message = <<-TEXT
        The group has ${data.google_compute_region_instance_group_manager.before_apply.target_size} servers, and this apply would delete all but ${var.server_count} at once. Remove them one at a time:
        1. Check that `consul operator raft list-peers` shows every server as a voter.
        2. Choose a follower in a zone that has two servers, and run
           gcloud compute instance-groups managed delete-instances ${var.name} --project ${var.project_id} --region ${var.region} --instances SERVER
        3. Wait until Raft no longer lists it. Repeat until ${var.server_count} are left, with one in each zone.
        4. Apply, and run scripts/replace-servers.
      TEXT
    }
  }
}

# Google reserves a deleted role's ID for weeks, so each deployment has an ID of its own.
resource "terraform_data" "role_suffix" {}

resource "google_project_iam_custom_role" "auto_join" {
  project     = var.project_id
  role_id     = "${replace(var.name, "-", "_")}_auto_join_${substr(terraform_data.role_suffix.id, 0, 8)}"
  title       = "Consul auto-join for ${var.name}"
  description = "The two calls by which Consul finds its servers"
  permissions = ["compute.instances.list", "compute.zones.list"]

  # A role that exists keeps its ID.
  lifecycle {
    ignore_changes = [role_id]
  }
}

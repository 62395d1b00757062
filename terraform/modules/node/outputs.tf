output "instance_template" {
  description = "The template, ready once everything that boot needs exists."
  value       = google_compute_instance_template.this.self_link_unique

  # Blocked probes would make the group recreate its VMs.
  depends_on = [
    google_compute_firewall.this,
    google_compute_router_nat.this,
    google_compute_subnetwork_iam_member.network_user,
    google_project_iam_member.this,
    google_secret_manager_secret_iam_member.this,
    google_storage_bucket_iam_member.packages,
  ]
}

output "autohealing" {
  description = "The liveness check, what it asks for, and how long a new VM has to boot before it counts."
  value = {
    health_check      = google_compute_health_check.live.id
    initial_delay_sec = 600
    asks = one(concat(
      google_compute_health_check.live.http_health_check[*].request_path,
      formatlist("tcp/%d", google_compute_health_check.live.tcp_health_check[*].port),
    ))
  }
}

output "service_account" {
  description = "The VMs' service account."
  value       = { email = google_service_account.this.email, member = google_service_account.this.member }
}

output "firewall_rules" {
  description = "Sources and ports of each firewall rule, by name."
  value = {
    for name, rule in google_compute_firewall.this : name => {
      sources = sort(setunion(coalesce(rule.source_ranges, []), coalesce(rule.source_service_accounts, [])))
      ports   = sort(flatten([for allow in rule.allow : [for port in allow.ports : "${allow.protocol}/${port}"]]))
    }
  }
}

output "dnsgate_config" {
  description = "The text of /etc/dnsgate/dnsgate.toml."
  value       = local.dnsgate_config
}

output "data_devices" {
  description = "Device names of the template's disks, except the boot disk."
  value       = [for disk in google_compute_instance_template.this.disk : disk.device_name if !disk.boot]
}

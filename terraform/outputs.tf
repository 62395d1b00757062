output "address" {
  description = "The load balancer's address."
  value       = module.load_balancer.address
}

output "dns_name" {
  description = "The domain that Cloud DNS forwards, with its final dot."
  value       = module.cloud_dns.dns_name
}

output "consul_api" {
  description = "URL of Consul's API on the load balancer, and the name in its certificate. Null unless client_ranges.api is set."
  value = local.publish_api ? {
    url             = "https://${module.load_balancer.address}:${local.ports.https}"
    tls_server_name = local.tls_server_name
  } : null
}

output "instance_group" {
  description = "Name of the servers' instance group, for gcloud and scripts/replace-servers."
  value       = google_compute_region_instance_group_manager.servers.name
}

output "backend_services" {
  description = "Names of the backend services, for `gcloud compute backend-services get-health`."
  value       = module.load_balancer.backend_services
}

output "service_account" {
  description = "Email of the servers' service account, for firewall rules of your own."
  value       = module.node.service_account.email
}

output "auto_join" {
  description = "The retry_join value for Consul client agents."
  value       = one(local.consul_config.retry_join)
}

output "dnsgate_config" {
  description = "The servers' /etc/dnsgate/dnsgate.toml, for `dnsgate check` before a rollout."
  value       = module.node.dnsgate_config
}

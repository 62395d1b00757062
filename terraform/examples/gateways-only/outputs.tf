output "address" {
  description = "The load balancer's address."
  value       = module.load_balancer.address
}

output "dnsgate_config" {
  description = "The gateways' configuration file."
  value       = module.gateways.dnsgate_config
}

output "dns_name" {
  description = "The forwarded domain, with its final dot."
  value       = google_dns_managed_zone.forwarding.dns_name
}

output "forwarding_zone" {
  description = "ID of the forwarding zone."
  value       = google_dns_managed_zone.forwarding.id
}

output "peering_zones" {
  description = "IDs of the peering zones, by the keys of peer_networks."
  value       = { for name, zone in google_dns_managed_zone.peering : name => zone.id }
}

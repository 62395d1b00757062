variable "name" {
  description = "Name of the forwarding zone, and prefix of the peering zones' names."
  type        = string
  default     = "dnsgate"
}

variable "network" {
  description = "ID or self link of the load balancer's VPC. The forwarding zone is made in that VPC's project."
  type        = string

  validation {
    condition     = can(regex(local.network_pattern, var.network))
    error_message = "network must be an ID or self link, such as projects/PROJECT/global/networks/NAME."
  }
}

variable "domain" {
  description = "The names to forward: consul, or dc1.consul for one datacenter only."
  type        = string
  default     = "consul"

  validation {
    condition     = can(regex("^[-\\w]+(\\.[-\\w]+)*\\.?$", var.domain))
    error_message = "domain must be a DNS name below the root, such as consul or dc1.consul."
  }
}

variable "target_address" {
  description = "The load balancer's address."
  type        = string

  validation {
    condition     = can(cidrnetmask("${var.target_address}/32"))
    error_message = "target_address must be an IPv4 address with no port: Cloud DNS always sends to port 53."
  }
}

variable "peer_networks" {
  description = "Other VPCs that should resolve the domain, as short name = ID or self link. Each gets a peering zone in its own project."
  type        = map(string)
  default     = {}

  validation {
    condition = alltrue([
      for name, network in var.peer_networks :
      can(regex("^[-a-z0-9]{0,29}[a-z0-9]$", name)) && can(regex(local.network_pattern, network))
    ])
    error_message = "peer_networks must map short lower-case names to IDs or self links, such as projects/PROJECT/global/networks/NAME."
  }

  validation {
    condition = !anytrue([
      for network in values(var.peer_networks) :
      try(regex(local.network_pattern, network) == regex(local.network_pattern, var.network), false)
    ])
    error_message = "peer_networks must not hold the load balancer's own VPC, which the forwarding zone already serves."
  }
}

variable "labels" {
  description = "Labels of the zones."
  type        = map(string)
  default     = {}
}

variable "consul" {
  description = "The existing agents: their addresses, their datacenter, and the service account of their VMs."
  type        = object({ addresses = list(string), datacenter = string, service_account = string })
}

variable "consul_api" {
  description = "Consul's HTTP API. With it the gateways discover the servers and watch services."
  type        = object({ url = string, tls_server_name = optional(string) })
  default     = null

  validation {
    condition     = var.consul_api == null || can(regex(":\\d+/?$", var.consul_api.url))
    error_message = "consul_api.url must name its port, such as https://10.0.0.1:8501, so that the firewall can open it."
  }
}

variable "secrets" {
  description = "Secret Manager secrets for consul_api: dns_token and tls_ca."
  type        = map(string)
  default     = {}
}

variable "dnsgate_deb" {
  description = "Where you put the deb (gs:// or https://), and its SHA-256."
  type        = object({ url = string, sha256 = string })
}

variable "project_id" {
  description = "Project of the gateways."
  type        = string
}

variable "network" {
  description = "ID of the VPC."
  type        = string
}

variable "subnetwork" {
  description = "ID of a subnetwork for the gateways."
  type        = string
}

variable "grant_network_user" {
  description = "For a Shared VPC: let the project's instance groups use that subnetwork."
  type        = bool
  default     = false
}

variable "region" {
  description = "Region of that subnetwork."
  type        = string
}

variable "zones" {
  description = "Two or more zones of that region."
  type        = set(string)
}

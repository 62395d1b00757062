variable "consul" {
  description = "The existing agents: their addresses, their datacenter, and the service account of their VMs."
  type        = object({ addresses = list(string), datacenter = string, service_account = string })
}

variable "dnsgate_deb" {
  description = "Where you put the deb (gs:// or https://), and its SHA-256."
  type        = object({ url = string, sha256 = string })
}

variable "project_id" {
  description = "Project of the VPC."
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

variable "region" {
  description = "Region of that subnetwork."
  type        = string
}

variable "zones" {
  description = "Two or more zones of that region."
  type        = set(string)
}

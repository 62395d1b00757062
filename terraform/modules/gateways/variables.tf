variable "project_id" {
  description = "Project that owns the gateways."
  type        = string
}

variable "region" {
  description = "Region of the gateways."
  type        = string
}

variable "zones" {
  description = "Two or more zones of the region to spread the gateways over."
  type        = set(string)

  validation {
    condition     = length(var.zones) >= 2 && alltrue([for zone in var.zones : startswith(zone, "${var.region}-")])
    error_message = "zones must be two or more different zones of ${var.region}."
  }
}

variable "network" {
  description = "ID or self link of the gateways' VPC, which may be a Shared VPC."
  type        = string
}

variable "subnetwork" {
  description = "ID or self link of the gateways' subnetwork."
  type        = string
}

variable "frontend" {
  description = "The load-balancer module's frontend output."
  type        = object({ address = string, drain_seconds = number, subnetwork = optional(string) })
}

variable "package" {
  description = "The dnsgate deb: a gs:// or https:// address, and its SHA-256."
  type        = object({ url = string, sha256 = string })
}

variable "backends" {
  description = "The existing Consul agents, each an address or host name with an optional port (8600 by default)."
  type        = list(string)

  validation {
    condition     = length(var.backends) > 0
    error_message = "backends must name at least one Consul agent."
  }

  validation {
    condition = !anytrue([
      for backend in var.backends :
      endswith(".${replace(lower(backend), "/\\.?(:\\d+)?$/", "")}", ".${trimsuffix(lower(var.domain), ".")}")
    ])
    error_message = "A backend's name must not lie inside the domain: looking it up would come back to these gateways."
  }
}

variable "consul_api" {
  description = "Consul's HTTP API, used to watch services, discover the servers and detect stale agents. Without it, the gateways use DNS only."
  type = object({
    url             = string
    discover        = optional(bool)
    tls_server_name = optional(string)
  })
  default = null

  validation {
    condition     = var.consul_api == null || can(regex("^https?://[^/@?\\s]+/?$", var.consul_api.url))
    error_message = "consul_api.url must be http://HOST:PORT or https://HOST:PORT, with no credentials in it."
  }
}

variable "secrets" {
  description = "Secret Manager secrets for consul_api: dns_token (reads nodes and services) and tls_ca, each as projects/PROJECT/secrets/NAME."
  type        = map(string)
  default     = {}

  validation {
    condition     = length(setsubtract(keys(var.secrets), var.consul_api == null ? [] : ["dns_token", "tls_ca"])) == 0
    error_message = "secrets may hold only dns_token and tls_ca, and only when consul_api is set."
  }
}

variable "autoscaling" {
  description = "Minimum and maximum number of gateways, and the autoscaler's CPU target."
  type = object({
    min_replicas = optional(number, 3)
    max_replicas = optional(number, 9)
    cpu_target   = optional(number, 0.5)
  })
  default = {}

  validation {
    condition     = var.autoscaling.min_replicas >= 2 && var.autoscaling.max_replicas >= var.autoscaling.min_replicas
    error_message = "autoscaling needs min_replicas of 2 or more, and max_replicas no lower than that."
  }

  validation {
    condition     = var.autoscaling.cpu_target > 0 && var.autoscaling.cpu_target < 1
    error_message = "autoscaling.cpu_target is a fraction between 0 and 1."
  }
}

variable "name" {
  description = "Prefix of every resource name, 3 to 24 characters."
  type        = string
  default     = "dnsgate"
}

variable "domain" {
  description = "The domain that the existing Consul serves."
  type        = string
  default     = "consul"
}

variable "datacenter" {
  description = "Datacenter of the backends. Health probes ask for it by name."
  type        = string
}

variable "client_ranges" {
  description = "IPv4 ranges that may query the gateways directly (dns) and scrape them (prometheus)."
  type        = object({ dns = optional(list(string), []), prometheus = optional(list(string), []) })
  default     = {}
}

variable "cloud_nat" {
  description = "Whether to create Cloud NAT, for package downloads. Turn it off if the subnetwork already has internet access."
  type        = bool
  default     = true
}

variable "rewrite_source" {
  description = "Whether nftables sets the source of replies to Cloud DNS to the load balancer's address. Turn it off before changing that address: see docs/deployment.md."
  type        = bool
  default     = true
  nullable    = false
}

variable "grant_network_user" {
  description = "For a Shared VPC: grant roles/compute.networkUser on the subnetwork to the project's Google APIs service agent, which creates the VMs."
  type        = bool
  default     = false
  nullable    = false
}

variable "wait_for_instances" {
  description = "Whether an apply waits, for up to 15 minutes, until every gateway has the new template and passes /live."
  type        = bool
  default     = false
  nullable    = false
}

variable "machine" {
  description = "Defaults: type e2-standard-2, image debian-cloud/debian-13 (debian-13-arm64 on Arm; any Debian or Ubuntu will do), boot_disk_gb 20, boot_disk_type pd-balanced (hyperdisk-balanced on N4, C4 and the like)."
  type = object({
    type           = optional(string)
    image          = optional(string)
    boot_disk_gb   = optional(number)
    boot_disk_type = optional(string)
  })
  default = {}
}

variable "dnsgate_settings" {
  description = "More dnsgate settings, such as { zone = { min_ttl = \"5s\" } }."
  type        = any
  default     = {}
}

variable "tags" {
  description = "Network tags of the gateways, for firewall rules or routes of your own."
  type        = list(string)
  default     = []
}

variable "labels" {
  description = "Labels of the gateways and their disks."
  type        = map(string)
  default     = {}
}

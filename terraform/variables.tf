# Variables that only pass through are validated by the module that uses them.

variable "project_id" {
  description = "Project that owns the servers."
  type        = string

  validation {
    condition     = can(regex("^([-.a-z0-9]+:)?[a-z][-a-z0-9]{4,28}[a-z0-9]$", var.project_id))
    error_message = "project_id must be the project's ID, not its name or number."
  }
}

variable "region" {
  description = "Region of the servers and the load balancer."
  type        = string

  validation {
    condition     = can(regex("^[a-z]+-[a-z]+[0-9]+$", var.region))
    error_message = "region must be a region, such as europe-west1, not a zone."
  }
}

variable "zones" {
  description = "Three zones of the region. They cannot change later: see docs/deployment.md."
  type        = set(string)

  validation {
    condition     = length(var.zones) == 3 && alltrue([for zone in var.zones : startswith(zone, "${var.region}-")])
    error_message = "zones must be three different zones of ${var.region}, so that losing one leaves a quorum."
  }
}

variable "network" {
  description = "ID or self link of the VPC. In a Shared VPC, firewall rules, NAT and the DNS zone go in the host project."
  type        = string
}

variable "subnetwork" {
  description = "ID or self link of the subnetwork of the servers and the load balancer."
  type        = string
}

variable "packages" {
  description = "Consul's release zip and the dnsgate deb: for each, a gs:// or https:// address and its SHA-256."
  type = object({
    consul  = object({ url = string, sha256 = string })
    dnsgate = object({ url = string, sha256 = string })
  })
}

variable "secrets" {
  description = "Secret Manager secrets, each as projects/PROJECT/secrets/NAME[/versions/N]. scripts/create-secrets makes them."
  type = object({
    gossip_key       = string
    management_token = string
    agent_token      = string
    dns_token        = string
    tls_ca           = string
    tls_certificate  = string
    tls_key          = string
  })

  validation {
    condition     = length(distinct(values(var.secrets))) == length(values(var.secrets))
    error_message = "Each of the secrets must be a different one: dns_token is given to dnsgate, and before Consul 1.17 requests with no token get its rights."
  }
}

variable "name" {
  description = "Prefix of every resource name, 3 to 24 characters. Unique in the project."
  type        = string
  default     = "consul"
}

variable "server_count" {
  description = "Number of Consul servers: 3 or 5. The plan refuses a lower number than the group has, and gives the steps."
  type        = number
  default     = 3

  validation {
    condition     = contains([3, 5], var.server_count)
    error_message = "server_count must be 3 or 5: an even count raises the quorum and tolerates no more failures."
  }
}

variable "datacenter" {
  description = "Consul's datacenter. The server certificate must name it."
  type        = string
  default     = "dc1"
}

variable "domain" {
  description = "Consul's DNS domain. The server certificate must name it."
  type        = string
  default     = "consul"
}

variable "forward_datacenter_only" {
  description = "Forward only DATACENTER.DOMAIN. Names without the datacenter, such as web.service.consul, then do not resolve."
  type        = bool
  default     = false
}

variable "peer_networks" {
  description = "Other VPCs that should resolve the domain, as short name = ID or self link."
  type        = map(string)
  default     = {}
}

variable "address" {
  description = "The load balancer's internal IPv4 address. By default Google picks one."
  type        = string
  default     = null
}

variable "drain_seconds" {
  description = "How long a stopping gateway fails /ready but still answers, 5 to 60. The health check's timing follows from it."
  type        = number
  default     = 15
}

variable "client_ranges" {
  description = <<-TEXT
    IPv4 ranges to allow, besides Cloud DNS and Google's health checks. dns: direct queries. prometheus: scrapes.
    api: Consul's HTTPS API, which is then published on the load balancer. agents: Consul client agents.
  TEXT
  type = object({
    dns        = optional(list(string), [])
    prometheus = optional(list(string), [])
    api        = optional(list(string), [])
    agents     = optional(list(string), [])
  })
  default = {}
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
  description = "Whether an apply waits, for up to 15 minutes, until Consul runs on every server."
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

variable "data_disk" {
  description = "Type and size of a new server's data disk; existing disks do not change. The default type is pd-ssd (hyperdisk-balanced on N4, C4 and the like)."
  type        = object({ type = optional(string), size_gb = optional(number, 50) })
  default     = {}

  validation {
    condition     = var.data_disk.size_gb >= 10 && (var.data_disk.type == null || can(regex("^(pd|hyperdisk)-", var.data_disk.type)))
    error_message = "data_disk must be a pd-* or hyperdisk-* type of at least 10 GB: a local SSD does not survive recreation."
  }
}

variable "snapshots" {
  description = "An existing bucket for Consul snapshots, a systemd calendar event for when to take them, and the Cloud Monitoring channels to notify of a failure. By default none is taken."
  type = object({
    bucket                = string
    schedule              = optional(string, "hourly")
    notification_channels = optional(list(string), [])
  })
  default = null

  validation {
    condition     = var.snapshots == null || can(regex("^[a-z0-9][-_.a-z0-9]+[a-z0-9]$", var.snapshots.bucket))
    error_message = "snapshots.bucket must be a bucket's name, without gs://."
  }

  validation {
    condition     = var.snapshots == null || try(can(regex("^[-\\w ,.:*/~+]+$", var.snapshots.schedule)) && length(split(" ", var.snapshots.schedule)) < 5, false)
    error_message = "snapshots.schedule must be a systemd calendar event, such as hourly or *-*-* 03:00:00, not a cron line."
  }
}

variable "notification_channels" {
  description = "Cloud Monitoring channels to notify of a certificate with under 90 days left, and of a failed snapshot. They are joined with those in snapshots."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "consul_settings" {
  description = "More keys for Consul's JSON configuration. They are readable in instance metadata, so put no secret here."
  type        = any
  default     = {}

  validation {
    condition     = try(length(setintersection(keys(var.consul_settings), local.managed_consul_keys)) == 0, false)
    error_message = "consul_settings must be an object without the keys that the module manages: ${join(", ", local.managed_consul_keys)}."
  }
}

variable "dnsgate_settings" {
  description = "More dnsgate settings, such as { cache = { size = \"256MiB\" }, zone = { min_ttl = \"5s\" } }."
  type        = any
  default     = {}
}

variable "labels" {
  description = "Labels of every resource that takes them."
  type        = map(string)
  default     = {}
}

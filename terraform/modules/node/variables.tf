variable "project_id" {
  description = "Project that owns the VMs."
  type        = string
}

variable "region" {
  description = "Region of the VMs."
  type        = string
}

variable "zones" {
  description = "Zones of the instance group, so that a change can be refused."
  type        = set(string)
  default     = []
}

variable "name" {
  description = "Prefix of every resource name."
  type        = string

  validation {
    condition     = can(regex("^[a-z][-a-z0-9]{1,22}[a-z0-9]$", var.name))
    error_message = "name must be 3 to 24 lower-case letters, digits and hyphens, start with a letter and not end with a hyphen."
  }
}

variable "network" {
  description = "ID or self link of the VPC."
  type        = string

  validation {
    condition     = can(regex("projects/[^/]+/global/networks/[^/]+$", var.network))
    error_message = "network must be an ID or self link, such as projects/PROJECT/global/networks/NAME."
  }
}

variable "subnetwork" {
  description = "ID or self link of the subnetwork."
  type        = string

  validation {
    condition     = can(regex("projects/[^/]+/regions/${var.region}/subnetworks/[^/]+$", var.subnetwork))
    error_message = "subnetwork must be an ID or self link in the VMs' region, such as projects/PROJECT/regions/${var.region}/subnetworks/NAME."
  }
}

variable "cloud_nat" {
  description = "Whether to create a Cloud NAT gateway for the subnetwork."
  type        = bool
}

variable "grant_network_user" {
  description = "Whether to let the project's instance groups use a Shared VPC's subnetwork."
  type        = bool
  default     = false
}

variable "machine" {
  description = "Machine type, image, and boot disk size and type. Null attributes take the defaults."
  type = object({
    type           = optional(string, "e2-standard-2")
    image          = optional(string)
    boot_disk_gb   = optional(number, 20)
    boot_disk_type = optional(string)
  })

  validation {
    condition     = var.machine.boot_disk_gb >= 10
    error_message = "machine.boot_disk_gb must be at least 10, the size of the image."
  }

  validation {
    condition     = var.machine.boot_disk_type == null || can(regex("^(pd|hyperdisk)-", var.machine.boot_disk_type))
    error_message = "machine.boot_disk_type must be a pd-* or hyperdisk-* type, such as hyperdisk-balanced."
  }
}

variable "data_disks" {
  description = "Disks that outlive the VM, by device name."
  type        = map(object({ type = optional(string), size_gb = number }))
  default     = {}
}

variable "tags" {
  description = "Network tags."
  type        = list(string)
}

variable "labels" {
  description = "Labels of the VMs and their disks."
  type        = map(string)
}

variable "packages" {
  description = "Files that boot downloads, by name. One is dnsgate."
  type        = map(object({ url = string, sha256 = string }))

  validation {
    condition     = alltrue([for package in values(var.packages) : can(regex("^(gs|https)://[^/@\\s]+/\\S+$", package.url))])
    error_message = "A package's url must be gs://BUCKET/OBJECT or https://HOST/PATH, with no user name or password."
  }

  validation {
    condition     = alltrue([for package in values(var.packages) : can(regex("^[0-9a-fA-F]{64}$", package.sha256))])
    error_message = "A package's sha256 must be the 64 hexadecimal digits that sha256sum prints."
  }
}

variable "secrets" {
  description = "Secret Manager secrets that boot reads, by name. dnsgate is given dns_token and tls_ca."
  type        = map(string)

  validation {
    condition     = alltrue([for id in values(var.secrets) : can(regex("^projects/[^/]+/secrets/[-\\w]+(/versions/[-\\w]+)?$", id))])
    error_message = "A secret is named, never given: projects/PROJECT/secrets/NAME, with /versions/N to pin a version."
  }
}

variable "project_roles" {
  description = "More project roles of the service account, by purpose."
  type        = map(string)
  default     = {}
}

variable "client_ranges" {
  description = "IPv4 ranges, besides Google's own, by purpose. Those of dns may query port 53, and those of prometheus may scrape port 9153."
  type        = map(list(string))

  validation {
    condition = alltrue([
      for range in flatten(values(var.client_ranges)) :
      can(cidrnetmask(range)) && try(cidrsubnet(range, 0, 0) == range, false) && !endswith(range, "/0")
    ])
    error_message = "Each client range must be an IPv4 network with no host bits set, such as 10.8.0.0/16, and not 0.0.0.0/0."
  }
}

variable "firewall_rules" {
  description = "More ingress rules, by name. A rule with no source is left out."
  type = map(object({
    description  = string
    ports        = map(list(number))
    ranges       = optional(list(string), [])
    from_members = optional(bool, false)
    from_probes  = optional(bool, false)
  }))
  default = {}
}

variable "autohealing_tcp_port" {
  description = "A port that a VM must keep open, or be recreated. By default dnsgate's /live decides."
  type        = number
  default     = null
}

variable "frontend" {
  description = "The load-balancer module's frontend output."
  type        = object({ address = string, drain_seconds = number, subnetwork = optional(string) })
}

variable "rewrite_source" {
  description = "Whether nftables sets the source of replies to Cloud DNS to the load balancer's address."
  type        = bool
  default     = true
}

variable "zone" {
  description = "The zone that dnsgate serves, and the agents behind it."
  type = object({
    domain     = string
    datacenter = string
    backends   = list(string)
    api        = optional(object({ url = string, discover = optional(bool), tls_server_name = optional(string) }))
  })

  validation {
    condition     = can(regex("^[a-z0-9-]+(\\.[a-z0-9-]+)*\\.?$", lower(var.zone.domain)))
    error_message = "domain must be a DNS name, such as consul."
  }

  validation {
    condition     = can(regex("^[a-z0-9][-_a-z0-9]*$", var.zone.datacenter))
    error_message = "datacenter must be lower-case letters, digits, hyphens and underscores, such as dc1."
  }
}

variable "dnsgate_settings" {
  description = "More dnsgate settings, as section = { key = value }. The section zone is the one [[zones]] entry."
  type        = any

  validation {
    condition = try(alltrue(flatten([
      for section, settings in var.dnsgate_settings : [
        for key in keys(settings) : can(regex("^[a-z_.]+$", "${section}.${key}")) && !can(keys(settings[key])) && settings[key] != null
      ]
    ])), false)
    error_message = "dnsgate_settings must have the form { section = { key = value } }, where a value is a string, number, bool or list."
  }

  validation {
    condition = !anytrue([
      for section, keys in local.managed_dnsgate_keys :
      anytrue([for key in keys : can(var.dnsgate_settings[section][key])])
    ])
    error_message = "dnsgate_settings may not change what must match the firewall and the load balancer: ${jsonencode(local.managed_dnsgate_keys)}."
  }
}

variable "boot" {
  description = "More files for the boot folder, and those of them to run before dnsgate is set up."
  type        = object({ files = map(string), steps = list(string) })
  default     = { files = {}, steps = [] }
}

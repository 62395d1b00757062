variable "project_id" {
  description = "An empty project with billing."
  type        = string
}

variable "consul_zip" {
  description = "URL of Consul's linux_amd64 zip, and its line of the release's SHA256SUMS."
  type        = object({ url = string, sha256 = string })
}

variable "dnsgate_deb" {
  description = "Path of the deb that packaging/build wrote."
  type        = string
}

variable "secrets" {
  description = "What scripts/create-secrets printed."
  type        = map(string)
}

variable "alert_email" {
  description = "Who is told of an expiring certificate or a failed snapshot. By default, whoever applies."
  type        = string
  default     = null
}

variable "region" {
  description = "Where to deploy."
  type        = string
  default     = "europe-west1"
}

variable "zones" {
  description = "Three zones of that region."
  type        = set(string)
  default     = ["europe-west1-b", "europe-west1-c", "europe-west1-d"]
}

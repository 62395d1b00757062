# The start-up script unpacks plain files into one folder and runs some of them, so the steps
# are ordinary shell scripts and no variable is ever pasted into code.

locals {
  boot_settings = {
    packages = {
      for name, package in var.packages : name => {
        sha256        = lower(package.sha256)
        authenticated = contains(keys(local.bucket_packages), name)
        url = try(
          "https://storage.googleapis.com/${local.bucket_packages[name].bucket}/${replace(urlencode(local.bucket_packages[name].object), "%2F", "/")}",
          package.url,
        )
      }
    }
    secrets = { for name, id in var.secrets : name => strcontains(id, "/versions/") ? id : "${id}/versions/latest" }
  }

  # A checkout on Windows may have put carriage returns into the files.
  startup_script = replace(templatefile("${path.module}/startup-script.tftpl", {
    steps = concat(["install-tools"], var.boot.steps, ["set-up-dnsgate"])
    files = merge(
      { for name in fileset("${path.module}/boot", "*") : name => file("${path.module}/boot/${name}") },
      { "settings.json" = jsonencode(local.boot_settings), "dnsgate.toml" = local.dnsgate_config },
      var.boot.files,
    )
  }), "\r\n", "\n")
}

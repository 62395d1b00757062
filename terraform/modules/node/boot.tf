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

  boot_steps = concat(["install-tools"], var.boot.steps, ["set-up-dnsgate"])
  boot_files = merge(
    { for name in fileset("${path.module}/boot", "*") : name => file("${path.module}/boot/${name}") },
    { "settings.json" = jsonencode(local.boot_settings), "dnsgate.toml" = local.dnsgate_config },
    var.boot.files,
  )

  script_parts = concat(
    [file("${path.module}/preamble.sh")],
    [
      for name, text in local.boot_files :
      "unpack ${name} ${startswith(text, "#!") ? "0755" : "0644"} <<'END_OF_BOOT_FILE'\n${chomp(text)}\nEND_OF_BOOT_FILE\n"
    ],
    # Closing 9 keeps the lock from whatever a step leaves running.
    [for step in local.boot_steps : "./${step} 9>&-"],
    ["echo 'dnsgate-boot: done'\n"],
  )

  # A checkout on Windows may have put carriage returns into the files.
  startup_script = replace(join("\n", local.script_parts), "\r\n", "\n")
}

#!/bin/bash
# Runs on every boot. Terraform appends the files to unpack, then the steps to run.
set -euo pipefail

exec 9>/run/dnsgate-boot.lock
flock 9
install -d -m 0755 /opt/dnsgate-boot
cd /opt/dnsgate-boot

# Renames into place, since a timer may be running the previous copy.
unpack() {
  cat >"$1.new"
  chmod "$2" "$1.new"
  mv "$1.new" "$1"
}

#!/bin/bash
# Runs on every boot. Terraform appends the files to unpack, then the steps to run.
set -euo pipefail

# Autohealing sees only Consul on a server, and would leave it without dnsgate after a failed download.
retry_later() {
  echo "dnsgate-boot: trying again in 5 minutes" >&2
  systemctl is-active --quiet dnsgate-boot-retry.timer ||
    systemd-run --quiet --collect --unit dnsgate-boot-retry --on-active 5min \
      systemctl restart --no-block google-startup-scripts.service
}
trap retry_later ERR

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

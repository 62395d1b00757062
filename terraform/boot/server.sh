# shellcheck shell=bash
# Shared by the steps that only a Consul server runs.
# shellcheck source=SCRIPTDIR/../modules/node/boot/common.sh
source /opt/dnsgate-boot/common.sh

readonly CONFIG_DIR=/etc/consul.d

# server_setting FILTER: a value from server.json, or nothing.
server_setting() { jq -r "$1 // empty" "$BOOT_DIR/server.json"; }

# token KIND: this server's master (management), agent or dns token. Before Consul 1.17, the last is named default.
token() { jq -er ".acl.tokens | .dns //= .default | .$1" "$CONFIG_DIR/30-node.json"; }

# consul_api TOKEN_KIND PATH [CURL_OPTION...]: one request to the local agent.
consul_api() {
  curl --fail --silent --show-error --max-time 30 --noproxy '*' \
    --header @<(echo "X-Consul-Token: $(token "$1")") "${@:3}" "http://127.0.0.1:8500/v1/$2"
}

# write_log LOG SEVERITY MESSAGE: writes to Cloud Logging, where an alert can see it.
write_log() {
  local project log
  project=$(metadata project/project-id) || return
  log=projects/$project/logs/$1
  jq -n --arg log "$log" --arg severity "$2" --arg message "$3" --arg server "$HOSTNAME" '{
    entries: [{logName: $log, resource: {type: "global"}, severity: $severity, jsonPayload: {message: $message, server: $server}}]
  }' >"$WORK_DIR/entry"
  google_request --header 'Content-Type: application/json' --data "@$WORK_DIR/entry" --output "$WORK_DIR/reply" \
    https://logging.googleapis.com/v2/entries:write
}

# log_snapshot SEVERITY MESSAGE
log_snapshot() { write_log "$(server_setting .snapshots.log)" "$@"; }

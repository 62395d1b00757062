{{/* The gateway's configuration file. */}}
{{- define "dnsgate.config" -}}
{{- range $table, $keys := dict "server" (list "listen" "drain") "admin" (list "listen") -}}
  {{- range $key := $keys -}}
    {{- if hasKey (get $.Values.config $table | default dict) $key -}}
      {{- fail (printf "config.%s.%s is set by the chart; remove it (for the drain, set drainSeconds)" $table $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $server := dict "listen" (list "0.0.0.0:8053" "[::]:8053") "drain" (printf "%ds" (int .Values.drainSeconds)) -}}
{{- $everyone := list "0.0.0.0/0" "::/0" -}}
{{- /* Pod addresses need not be private. Only the cluster reaches a ClusterIP; the other types keep the gateway's default. */ -}}
{{- if eq .Values.service.type "ClusterIP" }}{{ $_ := set $server "allow" $everyone }}{{ end -}}
{{- /* The kubelet's probes come from the node, whose address may be public or link-local. */ -}}
{{- $admin := dict "allow" $everyone -}}
{{- $config := mustMergeOverwrite (dict "server" $server "admin" $admin) (deepCopy .Values.config) -}}
{{- $consulZone := include "dnsgate.consulZone" .Values.consul | fromJson -}}
{{- $_ := set $config "zones" (prepend ($config.zones | default list) $consulZone) -}}
{{- /* CoreDNS gives up on a query at 2 s, and would never see a SERVFAIL that is sent then. */ -}}
{{- range $config.zones }}{{ $_ := set . "deadline" (.deadline | default "1500ms") }}{{ end -}}
{{- range $table, $content := $config -}}
  {{- if kindIs "slice" $content -}}
    {{- range $content }}{{ printf "[[%s]]\n%s\n" $table (include "dnsgate.tomlKeys" .) }}{{ end -}}
  {{- else -}}
    {{- printf "[%s]\n%s\n" $table (include "dnsgate.tomlKeys" $content) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Consul's zone, as JSON. */}}
{{- define "dnsgate.consulZone" -}}
{{- $zone := dict "name" .domain "backends" (list (printf "%s:%d" .host (int .dnsPort))) -}}
{{- if .api.enabled -}}
  {{- $https := not (empty .ca.secretName) -}}
  {{- $port := .api.port | default ($https | ternary 8501 8500) | int -}}
  {{- $api := dict "http" (printf "%s://%s:%d" ($https | ternary "https" "http") .host $port) -}}
  {{- /* The host's name lists the servers already, and the addresses that they advertise may be closed to pods. */ -}}
  {{- $_ := set $api "discover" false -}}
  {{- if $https -}}
    {{- $_ := set $api "ca_file" "/etc/consul/ca/ca.pem" -}}
    {{- $_ := set $api "tls_server_name" .ca.serverName -}}
  {{- end -}}
  {{- if .token.secretName }}{{ $_ := set $api "token_file" "/etc/consul/token/token" }}{{ end -}}
  {{- $_ := set $zone "consul" $api -}}
{{- else if or .token.secretName .ca.secretName -}}
  {{- fail "consul.token and consul.ca are only for Consul's API; remove them, or set consul.api.enabled" -}}
{{- else -}}
  {{- $_ := set $zone "consul" (dict "enabled" false) -}}
{{- end -}}
{{- mustMergeOverwrite $zone (deepCopy .zone) | toJson -}}
{{- end -}}

{{- define "dnsgate.tomlKeys" -}}
{{- range $key, $value := . -}}
  {{- if not (kindIs "invalid" $value) }}{{ printf "%s = %s\n" $key (include "dnsgate.tomlValue" $value) }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* Helm's toToml writes 2 as 2.0. JSON's strings, numbers and arrays are TOML too, so only tables need work. */}}
{{- define "dnsgate.tomlValue" -}}
{{- if kindIs "map" . -}}
  {{- $pairs := list -}}
  {{- range $key, $value := . -}}
    {{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "dnsgate.tomlValue" $value)) -}}
  {{- end -}}
  {{- printf "{ %s }" (join ", " $pairs) -}}
{{- else -}}
  {{- toJson . -}}
{{- end -}}
{{- end -}}

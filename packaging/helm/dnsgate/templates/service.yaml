{{- $name := include "dnsgate.name" . -}}
{{- $service := .Values.service -}}
{{- $split := and (eq $service.type "LoadBalancer") (not (empty $service.splitProtocols)) -}}
{{- $both := dict "name" $name "type" ($split | ternary "ClusterIP" $service.type) "protocols" (list "UDP" "TCP") -}}
{{- $services := list (set $both "clusterIP" $service.clusterIP) -}}
{{- if $split -}}
  {{- range list "UDP" "TCP" -}}
    {{- $services = append $services (dict "name" (printf "%s-%s" $name (lower .)) "type" "LoadBalancer" "protocols" (list .)) -}}
  {{- end -}}
{{- end -}}
{{- range $services }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "dnsgate.labels" $ | nindent 4 }}
  {{- if and $service.annotations (eq .type $service.type) }}
  annotations: {{ toJson $service.annotations }}
  {{- end }}
spec:
  type: {{ .type }}
  {{- with .clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  {{- if ne .type "ClusterIP" }}
  # Otherwise every client would have a node's address, and pass server.allow.
  externalTrafficPolicy: Local
  {{- end }}
  {{- if eq .type "LoadBalancer" }}
  {{- with $service.loadBalancerIP }}
  loadBalancerIP: {{ quote . }}
  {{- end }}
  {{- with $service.loadBalancerClass }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
  {{- end }}
  selector:
    {{- include "dnsgate.selector" $ | nindent 4 }}
  ports:
    {{- range .protocols }}
    - {name: dns-{{ lower . }}, port: 53, protocol: {{ . }}, targetPort: dns-{{ lower . }}}
    {{- end }}
{{- end }}

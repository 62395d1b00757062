{{- if .Values.serviceMonitor.enabled }}
# Apart from the DNS Service, which may be a load balancer.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "dnsgate.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dnsgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector:
    {{- include "dnsgate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 9153, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "dnsgate.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "dnsgate.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  # Names the job "dnsgate", as the alert rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "dnsgate.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # The gateway's own label "service" must not be renamed for the one that the operator adds.
      honorLabels: true
      # The alerts compare the gateways of one fleet, and each release is its own.
      relabelings:
        - {targetLabel: fleet, replacement: {{ printf "%s/%s" .Release.Namespace (include "dnsgate.name" .) | quote }}}
{{- end }}

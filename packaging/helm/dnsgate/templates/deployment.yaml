apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "dnsgate.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dnsgate.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "dnsgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "dnsgate.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* The checksum replaces the pods when the configuration changes. A mesh sidecar would capture their traffic. */}}
        {{- $annotations := dict "checksum/config" (include "dnsgate.config" . | sha256sum) "consul.hashicorp.com/connect-inject" "false" }}
        {{- mergeOverwrite $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # After the drain, the gateway waits up to 32 s for the queries in flight.
      terminationGracePeriodSeconds: {{ add (int .Values.drainSeconds) 35 }}
      # A full name is looked up as it is, before the search list is tried.
      dnsConfig:
        options: [{name: ndots, value: "3"}]
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      topologySpreadConstraints:
        {{- if .Values.topologySpreadConstraints }}
        {{- toYaml .Values.topologySpreadConstraints | nindent 8 }}
        {{- else }}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "dnsgate.selector" . | nindent 14 }}
        {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "dnsgate.selector" . | nindent 20 }}
        {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: dnsgate
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            # Unlike a wildcard, the pod's own address is right for IPv4 and for IPv6 clusters.
            - name: DNSGATE_ADMIN__LISTEN
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: dns-udp, containerPort: 8053, protocol: UDP}
            - {name: dns-tcp, containerPort: 8053, protocol: TCP}
            - {name: http, containerPort: 9153, protocol: TCP}
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # A new pod passes only once it has reached Consul, so a wrong address stops the rollout. Not /ready: while
          # Consul is down, a pod must stay in the Service to give its last good answers.
          readinessProbe:
            httpGet: {path: /serving, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # A refused configuration then shows in `kubectl describe pod`.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/dnsgate, readOnly: true}
            - {name: run, mountPath: /run/dnsgate}
            - {name: state, mountPath: /var/lib/dnsgate}
            {{- if .Values.consul.token.secretName }}
            - {name: consul-token, mountPath: /etc/consul/token, readOnly: true}
            {{- end }}
            {{- if .Values.consul.ca.secretName }}
            - {name: consul-ca, mountPath: /etc/consul/ca, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "dnsgate.name" . }}
        - {name: run, emptyDir: {}}
        - {name: state, emptyDir: {}}
        {{- with .Values.consul.token }}{{ if .secretName }}
        - name: consul-token
          secret:
            secretName: {{ quote .secretName }}
            items: [{key: {{ quote .key }}, path: token}]
        {{- end }}{{ end }}
        {{- with .Values.consul.ca }}{{ if .secretName }}
        - name: consul-ca
          secret:
            secretName: {{ quote .secretName }}
            items: [{key: {{ quote .key }}, path: ca.pem}]
        {{- end }}{{ end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}

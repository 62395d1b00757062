replicas: 2

image:
  # The name inside the archive that packaging/build writes. Set it to where you pushed the image.
  repository: localhost/dnsgate
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

consul:
  # The domain that Consul answers for.
  domain: consul
  # A name with an address for each server. This one is the headless Service of HashiCorp's chart, installed in the
  # namespace consul with global.name=consul.
  host: consul-server.consul.svc.cluster.local
  dnsPort: 8600
  api:
    # With the API, the gateway watches services and avoids stale servers. Without it, DNS probes alone judge them.
    enabled: true
    # The default is 8501 with a CA, and 8500 without.
    port: null
  # A Secret in the release's namespace with an ACL token.
  token:
    secretName: ""
    key: token
  # A Secret in the release's namespace with the CA of Consul's servers. It turns on HTTPS.
  ca:
    secretName: ""
    key: tls.crt
    # The name in every server's certificate: server.DATACENTER.DOMAIN.
    serverName: server.dc1.consul
  # More keys for Consul's zone, such as {min_ttl: 1s, consul: {max_lag: 5s}}.
  zone: {}

# Any other part of the configuration, such as {cache: {size: 32MiB}}. Entries under zones come after Consul's.
config:
  server:
    # The gateway's own default is one for each core of the node.
    workers: 2

# How long a pod that is stopping keeps answering, while every node takes it out of the Service.
# The grace period is 35 s longer, for the queries still in flight.
drainSeconds: 15

service:
  # With ClusterIP every client is answered. With NodePort or LoadBalancer only those in config.server.allow are, which
  # by default is the private ranges and Cloud DNS.
  type: ClusterIP
  # A fixed address survives a reinstallation, and so does the CoreDNS stanza that names it.
  clusterIP: ""
  annotations: {}
  # A LoadBalancer is two more Services, NAME-udp and NAME-tcp, since GKE and EKS refuse one with both protocols.
  # false makes it the one Service NAME.
  splitProtocols: true
  # The address that the two share. Clients repeat a large query over TCP at the same address.
  loadBalancerIP: ""
  loadBalancerClass: ""

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator. Its Prometheus usually selects them by a label.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}

resources:
  # No CPU limit, since throttling delays answers. The memory limit leaves room above the default 64 MiB cache.
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 256Mi}

# On OpenShift, which assigns the ids, set the first three to null.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

# These replace the defaults, which spread the pods over zones and over nodes where they can.
topologySpreadConstraints: []
affinity: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}

# For files that config names, such as a client certificate.
extraVolumes: []
extraVolumeMounts: []

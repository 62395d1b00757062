# Prometheus alerts for dnsgate. Each has an entry of the same name in the runbook, alerts.md.
# The first rule expects the scrape job to be called "dnsgate". Some rules compare the gateways of a job with each other:
# if they are meant to differ, as in two regions, give each set of targets its own label "fleet".
groups:
  - name: dnsgate-process
    rules:
      - alert: DnsgateDown
        expr: up{job="dnsgate"} == 0 or absent(up{job="dnsgate"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ with $labels.instance }}dnsgate at {{ . }} cannot be scraped{{ else }}Prometheus has no target in the job dnsgate{{ end }}."

      - alert: DnsgateWorkerStuck
        expr: dnsgate_live == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.instance }} is stuck, and its share of the queries gets no reply."

      - alert: DnsgateRestarting
        expr: changes(dnsgate_process_start_time_seconds[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 15 minutes."

      - alert: DnsgateReloadFailed
        expr: dnsgate_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its new configuration and still runs the old one."

      - alert: DnsgateGatewaysDiffer
        expr: >-
          label_replace(count by (job, fleet) (group by (job, fleet, digest) (dnsgate_config_info)), "what", "configurations", "", "") > 1
          or label_replace(count by (job, fleet) (group by (job, fleet, digest) (dnsgate_overrides_info)), "what", "overrides", "", "") > 1
        # Longer than a rollout.
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The gateways of {{ or $labels.fleet $labels.job }} have different {{ $labels.what }}, so the answer depends on which one is asked."

      - alert: DnsgateOverrideLeft
        # Unlike `for`, this is not reset when the gateway restarts.
        expr: >-
          dnsgate_overrides_active > 0
          and min_over_time(dnsgate_overrides_active[1d]) > 0
          and dnsgate_overrides_active offset 1d > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has answered from an override for a day."

      - alert: DnsgateCertificateExpiring
        expr: (dnsgate_certificate_expiry_timestamp_seconds - time()) / 86400 < 30
        labels:
          severity: "{{ if lt $value 3.0 }}critical{{ else }}warning{{ end }}"
        annotations:
          summary: 'The certificate of {{ $labels.source }} ({{ $labels.role }}) has {{ printf "%.0f" $value }} days left.'

      - alert: DnsgateQueryLogFailing
        expr: dnsgate_query_log_up == 0 or increase(dnsgate_query_log_dropped_total[15m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The query log of {{ $labels.instance }} ({{ $labels.destination }}) cannot be written, or has gaps."

  - name: dnsgate-backends
    rules:
      - alert: DnsgateZoneDown
        expr: sum without (state) (dnsgate_zone_backends{state=~"good|stale"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no usable backend for {{ $labels.zone }}."

      - alert: DnsgateBackendDown
        # A discovered server that has never answered may simply keep its DNS on loopback.
        expr: >-
          dnsgate_backend_state{state="down"} == 1
          unless ignoring (state, cause) dnsgate_backend_info{cause="never_answered"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Backend {{ $labels.backend }} of {{ $labels.zone }} is down, as seen from {{ $labels.instance }}."

      - alert: DnsgateBackendStale
        expr: dnsgate_backend_state{state="stale"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Backend {{ $labels.backend }} of {{ $labels.zone }} has lost its leader or lags behind it."

      - alert: DnsgateBackendsDisagree
        expr: >-
          rate(dnsgate_nxdomain_overruled_total[5m]) > 0
          or (
            avg_over_time(dnsgate_backend_blamed[10m]) > 0.5
            and ignoring (state) min_over_time(dnsgate_backend_state{state="good"}[10m]) == 1
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.backend "A backend" }} of {{ $labels.zone }} passes its probes, but fails or denies names that another resolves.'

      - alert: DnsgateApiUnavailable
        expr: dnsgate_backend_api_unavailable == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the API of {{ $labels.backend }}, so it cannot tell whether its answers are fresh."

      - alert: DnsgateDatacenterDown
        expr: dnsgate_datacenter_reachable == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Datacenter {{ $labels.datacenter }} cannot be reached from {{ $labels.instance }}."

      - alert: DnsgateBackendLeftDrained
        expr: dnsgate_backend_drained == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "Backend {{ $labels.backend }} of {{ $labels.zone }} has been drained at {{ $labels.instance }} for 6 hours."

  - name: dnsgate-queries
    rules:
      - alert: DnsgateQueriesFailing
        expr: >-
          sum without (outcome) (rate(dnsgate_outcomes_total{outcome=~"backend_error|timeout|outage|shed|loop"}[5m]))
          / sum without (outcome) (rate(dnsgate_outcomes_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of queries for {{ $labels.zone }} fail at {{ $labels.instance }}."

      # The next two fire when the share of queries that escape the rcode falls by a third, against the fleet's last six
      # hours. The past is the fleet's because a new configuration often comes on a new instance. Refusing over 99%
      # fires whatever the past was.
      - alert: DnsgateRefusalsJumped
        expr: >-
          (sum without (zone, outcome) (rate(dnsgate_outcomes_total{outcome=~"denied|no_zone|rate_limited"}[5m])) > 0.1)
          / sum without (zone, outcome) (rate(dnsgate_outcomes_total[5m]))
          > on (job, fleet) group_left () (
            clamp_max(1 - 2 / 3
              * sum by (job, fleet) (rate(dnsgate_outcomes_total{outcome!~"denied|no_zone|rate_limited"}[6h] offset 10m))
              / (sum by (job, fleet) (rate(dnsgate_outcomes_total[6h] offset 10m)) > 0), 0.99)
            or 0.99 * group by (job, fleet) (dnsgate_outcomes_total)
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its queries."

      - alert: DnsgateNxdomainJumped
        expr: >-
          (sum without (transport, type, rcode, outcome) (rate(dnsgate_queries_total{rcode="NXDOMAIN"}[5m])) > 0.1)
          / sum without (transport, type, rcode, outcome) (rate(dnsgate_queries_total[5m]))
          > on (job, fleet, zone) group_left () 1 - 2 / 3
            * sum by (job, fleet, zone) (rate(dnsgate_queries_total{rcode!="NXDOMAIN"}[6h] offset 10m))
            / sum by (job, fleet, zone) (rate(dnsgate_queries_total[6h] offset 10m))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of queries for {{ $labels.zone }} get NXDOMAIN at {{ $labels.instance }}, far more than before."

      - alert: DnsgateServingStale
        expr: rate(dnsgate_outcomes_total{outcome="stale"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} covers for failing backends of {{ $labels.zone }} with last good answers."

      - alert: DnsgateQueriesSlow
        expr: histogram_quantile(0.99, rate(dnsgate_query_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1% of queries for {{ $labels.zone }} take over {{ $value | humanizeDuration }} at {{ $labels.instance }}."

      - alert: DnsgateOverloaded
        expr: >-
          label_replace(sum without (outcome) (rate(dnsgate_outcomes_total{outcome="shed"}[5m])) > 0, "limit", "a cap in [limits]", "", "")
          or label_replace(rate(dnsgate_kernel_drops_total[5m]) > 0, "limit", "its receive buffers", "", "")
          or label_replace(dnsgate_process_open_fds / (dnsgate_process_max_fds > 0) > 0.8, "limit", "its file descriptors", "", "")
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The load on {{ $labels.instance }} is too much for {{ $labels.limit }}."

      - alert: DnsgateForwardingLoop
        expr: increase(dnsgate_outcomes_total{outcome="loop"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Queries for {{ $labels.zone }} come back to {{ $labels.instance }} through a backend."

  - name: dnsgate-host
    rules:
      - alert: DnsgateVipMissing
        expr: dnsgate_vip_present == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no local route for the load balancer's address {{ $labels.address }}."

      - alert: DnsgateCloudSilent
        # Over the whole job, since the load balancer may leave one VM without queries.
        expr: time() - max without (instance) (dnsgate_last_cloud_query_timestamp_seconds > 0) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No gateway has heard from a cloud forwarder for {{ $value | humanizeDuration }}."

      - alert: DnsgateNftablesFailed
        expr: >-
          sum without (state) (dnsgate_nftables_state{state="failed"}) == 1
          or increase(dnsgate_nftables_repairs_total[30m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot install its nftables table, or something keeps removing it."

# Run with `promtool test rules alerts.test.yml`. A check without exp_alerts expects silence.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a target stops answering, then all are gone
    interval: 1m
    input_series:
      - {series: 'up{job="dnsgate",instance="a"}', values: 1 1 0x4 stale}
      - {series: 'up{job="other",instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: DnsgateDown, eval_time: 3m}
      - alertname: DnsgateDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: dnsgate, instance: a}
            exp_annotations:
              summary: "dnsgate at a cannot be scraped."
      - {alertname: DnsgateDown, eval_time: 8m}
      - alertname: DnsgateDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: dnsgate}
            exp_annotations:
              summary: "Prometheus has no target in the job dnsgate."

  - name: a worker misses one scrape, then sticks
    interval: 1m
    input_series:
      - {series: 'dnsgate_live{instance="a"}', values: 1 0 1 0x3}
    alert_rule_test:
      - {alertname: DnsgateWorkerStuck, eval_time: 1m}
      - alertname: DnsgateWorkerStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "A worker of a is stuck, and its share of the queries gets no reply."

  - name: one restart is routine and four are not
    interval: 1m
    input_series:
      - {series: 'dnsgate_process_start_time_seconds{instance="a"}', values: 1 2 2 2 3 4 5}
    alert_rule_test:
      - {alertname: DnsgateRestarting, eval_time: 3m}
      - alertname: DnsgateRestarting
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a restarted 4 times in 15 minutes."

  - name: a failed reload is left unmended
    interval: 1m
    input_series:
      - {series: 'dnsgate_last_reload_successful{instance="a"}', values: 1 0x8 1}
    alert_rule_test:
      - {alertname: DnsgateReloadFailed, eval_time: 4m}
      - {alertname: DnsgateReloadFailed, eval_time: 10m}
      - alertname: DnsgateReloadFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a refused its new configuration and still runs the old one."

  - name: descriptors run short, except where they have no limit
    interval: 1m
    input_series:
      - {series: 'dnsgate_process_open_fds{instance="a"}', values: 700x6 900x13}
      - {series: 'dnsgate_process_max_fds{instance="a"}', values: 1000x20}
      - {series: 'dnsgate_process_open_fds{instance="b"}', values: 900x20}
      - {series: 'dnsgate_process_max_fds{instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: DnsgateOverloaded, eval_time: 13m}
      - alertname: DnsgateOverloaded
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, limit: its file descriptors}
            exp_annotations:
              summary: "The load on a is too much for its file descriptors."

  - name: a stale backend keeps a zone up until it too goes down
    interval: 1m
    input_series:
      - {series: 'dnsgate_zone_backends{instance="a",zone="consul",state="good"}', values: 1 0x10}
      - {series: 'dnsgate_zone_backends{instance="a",zone="consul",state="stale"}', values: 0 1x4 0x5}
      - {series: 'dnsgate_zone_backends{instance="a",zone="consul",state="down"}', values: 0x5 1x5}
    alert_rule_test:
      - {alertname: DnsgateZoneDown, eval_time: 5m}
      - alertname: DnsgateZoneDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, zone: consul}
            exp_annotations:
              summary: "a has no usable backend for consul."

  - name: a backend is stale, then down, and a discovered one has never answered
    interval: 1m
    input_series:
      - {series: 'dnsgate_backend_state{instance="a",zone="consul",backend="x",state="stale"}', values: 0 1x3 0x8}
      - {series: 'dnsgate_backend_state{instance="a",zone="consul",backend="x",state="down"}', values: 0x4 1x8}
      - {series: 'dnsgate_backend_info{instance="a",zone="consul",backend="x",cause="no_reply"}', values: _x5 1x8}
      - {series: 'dnsgate_backend_state{instance="a",zone="consul",backend="y",state="down"}', values: 1x12}
      - {series: 'dnsgate_backend_info{instance="a",zone="consul",backend="y",cause="never_answered"}', values: 1x12}
    alert_rule_test:
      - {alertname: DnsgateBackendStale, eval_time: 2m}
      - {alertname: DnsgateBackendStale, eval_time: 6m}
      - alertname: DnsgateBackendStale
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, backend: x, state: stale}
            exp_annotations:
              summary: "Backend x of consul has lost its leader or lags behind it."
      - {alertname: DnsgateBackendDown, eval_time: 8m}
      - alertname: DnsgateBackendDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, backend: x, state: down}
            exp_annotations:
              summary: "Backend x of consul is down, as seen from a."

  - name: failing queries is news only while the probes pass
    interval: 1m
    input_series:
      - {series: 'dnsgate_backend_blamed{instance="a",zone="consul",backend="x"}', values: 0x10 1x25}
      - {series: 'dnsgate_backend_state{instance="a",zone="consul",backend="x",state="good"}', values: 1x35}
      - {series: 'dnsgate_backend_blamed{instance="a",zone="consul",backend="y"}', values: 1x35}
      - {series: 'dnsgate_backend_state{instance="a",zone="consul",backend="y",state="good"}', values: 0x35}
    alert_rule_test:
      - {alertname: DnsgateBackendsDisagree, eval_time: 20m}
      - alertname: DnsgateBackendsDisagree
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, backend: x}
            exp_annotations:
              summary: "x of consul passes its probes, but fails or denies names that another resolves."

  - name: backends disagree once, then steadily
    interval: 1m
    input_series:
      - {series: 'dnsgate_nxdomain_overruled_total{instance="a",zone="consul"}', values: 0 3x19 4+1x20}
    alert_rule_test:
      - {alertname: DnsgateBackendsDisagree, eval_time: 17m}
      - alertname: DnsgateBackendsDisagree
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul}
            exp_annotations:
              summary: "A backend of consul passes its probes, but fails or denies names that another resolves."

  - name: failures pass 5%, and refusals are not failures
    interval: 1m
    input_series:
      - {series: 'dnsgate_outcomes_total{instance="a",zone="consul",outcome="forwarded"}', values: 0+90x30}
      - {series: 'dnsgate_outcomes_total{instance="a",zone="consul",outcome="timeout"}', values: 0+1x14 24+10x15}
      - {series: 'dnsgate_outcomes_total{instance="a",outcome="denied"}', values: 0+5000x30}
    alert_rule_test:
      - {alertname: DnsgateQueriesFailing, eval_time: 14m}
      - alertname: DnsgateQueriesFailing
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, zone: consul}
            exp_annotations:
              summary: "10% of queries for consul fail at a."

  - name: old answers cover a blip, then an outage
    interval: 1m
    input_series:
      - {series: 'dnsgate_outcomes_total{instance="a",zone="consul",outcome="stale"}', values: 0 9x13 10+10x15}
    alert_rule_test:
      - {alertname: DnsgateServingStale, eval_time: 12m}
      - alertname: DnsgateServingStale
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, outcome: stale}
            exp_annotations:
              summary: "a covers for failing backends of consul with last good answers."

  - name: one zone is slow and another is fast
    interval: 1m
    input_series:
      - {series: 'dnsgate_query_duration_seconds_bucket{instance="a",zone="consul",le="0.25"}', values: 0+98x20}
      - {series: 'dnsgate_query_duration_seconds_bucket{instance="a",zone="consul",le="0.5"}', values: 0+100x20}
      - {series: 'dnsgate_query_duration_seconds_bucket{instance="a",zone="consul",le="+Inf"}', values: 0+100x20}
      - {series: 'dnsgate_query_duration_seconds_bucket{instance="a",zone="corp",le="0.25"}', values: 0+100x20}
      - {series: 'dnsgate_query_duration_seconds_bucket{instance="a",zone="corp",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: DnsgateQueriesSlow, eval_time: 8m}
      - alertname: DnsgateQueriesSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul}
            exp_annotations:
              summary: "1% of queries for consul take over 375ms at a."

  - name: overload comes as one burst, then stays
    interval: 1m
    input_series:
      - {series: 'dnsgate_outcomes_total{instance="a",zone="consul",outcome="shed"}', values: 0 500x13 560+60x15}
      - {series: 'dnsgate_kernel_drops_total{instance="b"}', values: 0 40x13 160+120x15}
    alert_rule_test:
      - {alertname: DnsgateOverloaded, eval_time: 12m}
      - alertname: DnsgateOverloaded
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, limit: "a cap in [limits]"}
            exp_annotations:
              summary: "The load on a is too much for a cap in [limits]."
          - exp_labels: {severity: warning, instance: b, limit: its receive buffers}
            exp_annotations:
              summary: "The load on b is too much for its receive buffers."

  - name: one query loops
    interval: 1m
    input_series:
      - {series: 'dnsgate_outcomes_total{instance="a",zone="consul",outcome="loop"}', values: 0x3 1x25}
    alert_rule_test:
      - {alertname: DnsgateForwardingLoop, eval_time: 3m}
      - {alertname: DnsgateForwardingLoop, eval_time: 25m}
      - alertname: DnsgateForwardingLoop
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, outcome: loop}
            exp_annotations:
              summary: "Queries for consul come back to a through a backend."

  - name: the VIP comes late, then goes
    interval: 1m
    input_series:
      - {series: 'dnsgate_vip_present{instance="a",address="vip"}', values: 0 0 1 1 0x6}
    alert_rule_test:
      - {alertname: DnsgateVipMissing, eval_time: 1m}
      - alertname: DnsgateVipMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, address: vip}
            exp_annotations:
              summary: "a has no local route for the load balancer's address vip."

  - name: the cloud falls silent at one gateway, then at both; another job never heard from it
    interval: 1m
    input_series:
      - {series: 'dnsgate_last_cloud_query_timestamp_seconds{job="dnsgate",instance="a"}', values: 60x90}
      - {series: 'dnsgate_last_cloud_query_timestamp_seconds{job="dnsgate",instance="b"}', values: 0+60x40 2400x50}
      - {series: 'dnsgate_last_cloud_query_timestamp_seconds{job="lab",instance="c"}', values: 0x90}
    alert_rule_test:
      - {alertname: DnsgateCloudSilent, eval_time: 60m}
      - alertname: DnsgateCloudSilent
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, job: dnsgate}
            exp_annotations:
              summary: "No gateway has heard from a cloud forwarder for 40m 0s."

  - name: the table cannot be installed
    interval: 1m
    input_series:
      - {series: 'dnsgate_nftables_state{instance="a",state="failed"}', values: 0 1x8}
      - {series: 'dnsgate_nftables_state{instance="b",state="disabled"}', values: 1x9}
    alert_rule_test:
      - {alertname: DnsgateNftablesFailed, eval_time: 3m}
      - alertname: DnsgateNftablesFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a cannot install its nftables table, or something keeps removing it."

  - name: the table is repaired once, then every minute
    interval: 1m
    input_series:
      - {series: 'dnsgate_nftables_repairs_total{instance="a"}', values: 0 1x9 2+1x15}
    alert_rule_test:
      - {alertname: DnsgateNftablesFailed, eval_time: 10m}
      - alertname: DnsgateNftablesFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a cannot install its nftables table, or something keeps removing it."

  - name: one agent's API is away for a restart, and another's for good
    interval: 1m
    input_series:
      - {series: 'dnsgate_backend_api_unavailable{instance="a",zone="consul",backend="b1"}', values: 0 1x3 0x12}
      - {series: 'dnsgate_backend_api_unavailable{instance="a",zone="consul",backend="b2"}', values: 0 1x15}
    alert_rule_test:
      - {alertname: DnsgateApiUnavailable, eval_time: 8m}
      - alertname: DnsgateApiUnavailable
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, backend: b2}
            exp_annotations:
              summary: "a cannot use the API of b2, so it cannot tell whether its answers are fresh."

  - name: one of two other datacenters goes down
    interval: 1m
    input_series:
      - {series: 'dnsgate_datacenter_reachable{instance="a",zone="consul",datacenter="dc2"}', values: 1 0x6}
      - {series: 'dnsgate_datacenter_reachable{instance="a",zone="consul",datacenter="dc3"}', values: 1x7}
    alert_rule_test:
      - {alertname: DnsgateDatacenterDown, eval_time: 2m}
      - alertname: DnsgateDatacenterDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, datacenter: dc2}
            exp_annotations:
              summary: "Datacenter dc2 cannot be reached from a."

  - name: one drain lasts an upgrade, and another is forgotten
    interval: 1m
    input_series:
      - {series: 'dnsgate_backend_drained{instance="a",zone="consul",backend="b1"}', values: 1x30 0x370}
      - {series: 'dnsgate_backend_drained{instance="a",zone="consul",backend="b2"}', values: 1x400}
    alert_rule_test:
      - {alertname: DnsgateBackendLeftDrained, eval_time: 5h}
      - alertname: DnsgateBackendLeftDrained
        eval_time: 370m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, zone: consul, backend: b2}
            exp_annotations:
              summary: "Backend b2 of consul has been drained at a for 6 hours."

  - name: a certificate passes the mark of 30 days, 5 minutes in
    interval: 1m
    input_series:
      - {series: 'dnsgate_certificate_expiry_timestamp_seconds{instance="a",role="consul_agent",source="https://b1"}', values: 2592300x10}
    alert_rule_test:
      - {alertname: DnsgateCertificateExpiring, eval_time: 4m}
      - alertname: DnsgateCertificateExpiring
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, role: consul_agent, source: "https://b1"}
            exp_annotations:
              summary: "The certificate of https://b1 (consul_agent) has 30 days left."

  - name: a certificate passes the mark of 3 days, 5 minutes in
    interval: 1m
    input_series:
      - {series: 'dnsgate_certificate_expiry_timestamp_seconds{instance="a",role="encrypted",source="cert.pem"}', values: 259500x10}
    alert_rule_test:
      - alertname: DnsgateCertificateExpiring
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, role: encrypted, source: cert.pem}
            exp_annotations:
              summary: "The certificate of cert.pem (encrypted) has 3 days left."
      - alertname: DnsgateCertificateExpiring
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, role: encrypted, source: cert.pem}
            exp_annotations:
              summary: "The certificate of cert.pem (encrypted) has 3 days left."

  - name: the collector restarts once, then stays away; a slow disk loses entries
    interval: 1m
    input_series:
      - {series: 'dnsgate_query_log_up{instance="a",destination="dnstap"}', values: 1 0 1 0x5}
      - {series: 'dnsgate_query_log_up{instance="b",destination="file"}', values: 1x8}
      - {series: 'dnsgate_query_log_dropped_total{instance="b",destination="file"}', values: 0x3 10x4}
    alert_rule_test:
      - {alertname: DnsgateQueryLogFailing, eval_time: 3m}
      - alertname: DnsgateQueryLogFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, destination: dnstap}
            exp_annotations:
              summary: "The query log of a (dnstap) cannot be written, or has gaps."
          - exp_labels: {severity: warning, instance: b, destination: file}
            exp_annotations:
              summary: "The query log of b (file) cannot be written, or has gaps."

  - name: a wrong allow list refuses half of one gateway's clients, and a renamed zone all of another's, for hours
    interval: 1m
    input_series:
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="a",zone="consul",outcome="forwarded"}', values: 0+600x60 36300+300x120}
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="a",zone="",outcome="denied"}', values: 0x60 300+300x120}
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="b",zone="consul",outcome="forwarded"}', values: 0+600x60 stale}
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="b",zone="",outcome="no_zone"}', values: 0x60 600+600x120}
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="c",zone="consul",outcome="forwarded"}', values: 0+600x180}
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="c",zone="",outcome="denied"}', values: 0x180}
    alert_rule_test:
      - {alertname: DnsgateRefusalsJumped, eval_time: 60m}
      - alertname: DnsgateRefusalsJumped
        eval_time: 72m
        exp_alerts:
          - exp_labels: {severity: critical, job: dnsgate, instance: a}
            exp_annotations:
              summary: "a refuses 50% of its queries."
          - exp_labels: {severity: critical, job: dnsgate, instance: b}
            exp_annotations:
              summary: "b refuses 100% of its queries."
      - alertname: DnsgateRefusalsJumped
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: critical, job: dnsgate, instance: b}
            exp_annotations:
              summary: "b refuses 100% of its queries."

  - name: steady refusals, a burst and a trickle are no jump
    interval: 1m
    input_series:
      - {series: 'dnsgate_outcomes_total{job="steady",instance="a",zone="consul",outcome="forwarded"}', values: 0+100x90}
      - {series: 'dnsgate_outcomes_total{job="steady",instance="a",zone="",outcome="no_zone"}', values: 0+900x90}
      - {series: 'dnsgate_outcomes_total{job="burst",instance="b",zone="consul",outcome="forwarded"}', values: 0+600x90}
      - {series: 'dnsgate_outcomes_total{job="burst",instance="b",zone="",outcome="denied"}', values: 0x60 9000x30}
      - {series: 'dnsgate_outcomes_total{job="trickle",instance="c",zone="consul",outcome="forwarded"}', values: 0+1x90}
      - {series: 'dnsgate_outcomes_total{job="trickle",instance="c",zone="",outcome="denied"}', values: 0x60 2+2x30}
    alert_rule_test:
      - {alertname: DnsgateRefusalsJumped, eval_time: 8m}
      - {alertname: DnsgateRefusalsJumped, eval_time: 65m}
      - {alertname: DnsgateRefusalsJumped, eval_time: 67m}
      - {alertname: DnsgateRefusalsJumped, eval_time: 90m}

  - name: a gateway refuses everyone from its start
    interval: 1m
    input_series:
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="a",zone="consul",outcome="forwarded"}', values: 0x60}
      - {series: 'dnsgate_outcomes_total{job="dnsgate",instance="a",zone="",outcome="denied"}', values: 0+600x60}
    alert_rule_test:
      - alertname: DnsgateRefusalsJumped
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: dnsgate, instance: a}
            exp_annotations:
              summary: "a refuses 100% of its queries."
      - alertname: DnsgateRefusalsJumped
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, job: dnsgate, instance: a}
            exp_annotations:
              summary: "a refuses 100% of its queries."

  - name: a narrowed token shows on the gateway that replaces another, and search lists in another zone do not
    interval: 1m
    input_series:
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="old",zone="consul",rcode="NOERROR"}', values: 0+950x60 stale}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="old",zone="consul",rcode="NXDOMAIN"}', values: 0+50x60 stale}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="new",zone="consul",rcode="NOERROR"}', values: _x60 0+110x60}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="new",zone="consul",rcode="NXDOMAIN"}', values: _x60 0+890x60}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="new",zone="corp",rcode="NOERROR"}', values: 0+200x120}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="new",zone="corp",rcode="NXDOMAIN"}', values: 0+800x120}
    alert_rule_test:
      - {alertname: DnsgateNxdomainJumped, eval_time: 60m}
      - alertname: DnsgateNxdomainJumped
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: dnsgate, instance: new, zone: consul}
            exp_annotations:
              summary: "89% of queries for consul get NXDOMAIN at new, far more than before."
      - alertname: DnsgateNxdomainJumped
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, job: dnsgate, instance: new, zone: consul}
            exp_annotations:
              summary: "89% of queries for consul get NXDOMAIN at new, far more than before."

  - name: the first NXDOMAIN ever begins a jump, but not in a trickle
    interval: 1m
    input_series:
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="a",zone="consul",rcode="NOERROR"}', values: 0+600x30 18300+300x20}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="a",zone="consul",rcode="NXDOMAIN"}', values: _x31 300+300x20}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="a",zone="lab",rcode="NOERROR"}', values: 0+1x50}
      - {series: 'dnsgate_queries_total{job="dnsgate",instance="a",zone="lab",rcode="NXDOMAIN"}', values: 0x30 2+2x20}
    alert_rule_test:
      - alertname: DnsgateNxdomainJumped
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: dnsgate, instance: a, zone: consul}
            exp_annotations:
              summary: "50% of queries for consul get NXDOMAIN at a, far more than before."

  - name: a rollout takes a quarter of an hour, and the next one misses a gateway
    interval: 1m
    input_series:
      - {series: 'dnsgate_config_info{job="dnsgate",instance="a",digest="second"}', values: 1x30 stale}
      - {series: 'dnsgate_config_info{job="dnsgate",instance="a",digest="third"}', values: _x31 1x30}
      - {series: 'dnsgate_config_info{job="dnsgate",instance="b",digest="first"}', values: 1x15 stale}
      - {series: 'dnsgate_config_info{job="dnsgate",instance="b",digest="second"}', values: _x16 1x45}
    alert_rule_test:
      - {alertname: DnsgateGatewaysDiffer, eval_time: 15m}
      - {alertname: DnsgateGatewaysDiffer, eval_time: 30m}
      - alertname: DnsgateGatewaysDiffer
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, job: dnsgate, what: configurations}
            exp_annotations:
              summary: "The gateways of dnsgate have different configurations, so the answer depends on which one is asked."

  - name: an override reaches all gateways in turn, and then is removed from one; another fleet has none
    interval: 1m
    input_series:
      - {series: 'dnsgate_overrides_info{job="dnsgate",fleet="eu",instance="a",digest="web"}', values: 1x70}
      - {series: 'dnsgate_overrides_info{job="dnsgate",fleet="eu",instance="b",digest="none"}', values: 1x5 stale _x29 1x35}
      - {series: 'dnsgate_overrides_info{job="dnsgate",fleet="eu",instance="b",digest="web"}', values: _x6 1x29 stale}
      - {series: 'dnsgate_overrides_info{job="dnsgate",fleet="us",instance="c",digest="none"}', values: 1x70}
    alert_rule_test:
      - {alertname: DnsgateGatewaysDiffer, eval_time: 30m}
      - alertname: DnsgateGatewaysDiffer
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, job: dnsgate, fleet: eu, what: overrides}
            exp_annotations:
              summary: "The gateways of eu have different overrides, so the answer depends on which one is asked."

  - name: one override outlasts a day and a restart, and another gateway has two short ones
    interval: 5m
    input_series:
      - {series: 'dnsgate_overrides_active{instance="a"}', values: 0 1x100 stale 1x200}
      - {series: 'dnsgate_overrides_active{instance="b"}', values: 1x100 0 1x200}
    alert_rule_test:
      - {alertname: DnsgateOverrideLeft, eval_time: 23h}
      - alertname: DnsgateOverrideLeft
        eval_time: 1460m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a has answered from an override for a day."

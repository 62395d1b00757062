apiVersion: v2
name: dnsgate
description: A DNS forwarding gateway between the cluster's DNS and Consul
type: application
version: 0.3.0
appVersion: 0.3.0
# From 1.26, a Service of any type may have both UDP and TCP ports.
kubeVersion: ">=1.26.0-0"
keywords: [consul, dns]
annotations:
  licenses: Apache-2.0

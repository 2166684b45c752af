apiVersion: v2
name: bedkeeper
description: Leases the beds of a shared hardware test lab, without conflict.
type: application
version: 0.2.0
appVersion: 0.2.0
# gRPC probes are stable from 1.27.
kubeVersion: ">=1.27.0-0"

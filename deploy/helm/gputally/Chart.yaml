apiVersion: v2
name: gputally
description: Says whether each pod's GPUs compute, hang or idle, and names the rank and the line at fault
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"

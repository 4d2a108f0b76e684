apiVersion: v2
name: preflight
description: Tells a GPU cluster which nodes are fit for a job before it starts
version: 0.2.0
appVersion: "0.2.0"
# Since 1.30, a pod's token names its node.
kubeVersion: ">=1.30.0-0"

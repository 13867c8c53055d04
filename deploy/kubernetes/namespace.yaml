apiVersion: v1
kind: Namespace
metadata:
  name: toolcell
  labels:
    pod-security.kubernetes.io/enforce: restricted

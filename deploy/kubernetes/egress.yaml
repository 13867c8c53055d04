# Scripts have no network. This bounds the service itself, and any stdio server that it starts.
# Add a rule for an identity provider's keys, a trace collector or a server outside the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolcell-egress
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: toolcell }
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
          podSelector:
            matchLabels: { k8s-app: kube-dns }
      ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: postgres }
      ports: [{ port: 5432, protocol: TCP }]
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: vllm }
      ports: [{ port: 8000, protocol: TCP }]
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: tools }
      ports: [{ port: 9001, protocol: TCP }]

# Baton on Kubernetes, under the KubeRay operator. Build deploy/Dockerfile, set the image and the
# claim's storage class, then:
#
#     kubectl create secret generic baton --from-literal=api-key=... --from-literal=hf-token=...
#     kubectl apply -f deploy/cluster/kuberay.yaml
#
# Only a gated model needs hf-token. This file hasn't been launched. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
spec:
  upgradeStrategy:
    type: NewCluster # For a new image. The old cluster is deleted once the new one serves.
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: baton
        import_path: deploy.app:build
        route_prefix: null
        external_scaler_enabled: true
        args:
          model: Qwen/Qwen3-8B
          host: 0.0.0.0
          gpus-per-worker: 1
          max-prefill: 4
          max-decode: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # KubeRay 1.6 or later makes the token, and uses it itself.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2 # The first version ignores labels.
    headGroupSpec:
      labels: {baton-role: router}
      rayStartParams: {}
      template:
        metadata:
          labels: {app: baton-router}
        spec:
          terminationGracePeriodSeconds: &grace 90
          securityContext: &security {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          volumes: &volumes
            - {name: models, persistentVolumeClaim: {claimName: baton-models}}
          containers:
            - name: ray
              image: &image registry.example.com/baton:0.1.0
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
              env:
                - name: BATON_API_KEY
                  valueFrom: {secretKeyRef: {name: baton, key: api-key}}
                - &hub_token
                  name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: baton, key: hf-token, optional: true}}
                - &hub_cache {name: HF_HOME, value: /models}
                # At least 10 more than drain-seconds, and less than the grace period.
                - &drain {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "80"}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    # These pods never show as Ready. To KubeRay that means "takes requests", as only a router does.
    workerGroupSpecs:
      - groupName: prefill
        labels: {baton-role: prefill}
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template: &worker
          spec:
            terminationGracePeriodSeconds: *grace
            securityContext: *security
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                volumeMounts: *mounts
                env: [*hub_token, *hub_cache, *drain]
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
      - groupName: decode
        labels: {baton-role: decode}
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template: *worker
---
# The hub's cache, so that a model is downloaded once for all pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-models
spec:
  storageClassName: shared # One that many nodes can mount, such as EFS, Filestore or NFS.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# For clients. KubeRay's own Service lacks the gRPC port.
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  # KubeRay gives a head the second label only while its /-/healthz answers 200.
  selector: {app: baton-router, ray.io/serve: "true"}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 9000}

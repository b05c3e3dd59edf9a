# Baton on Kubernetes, under the KubeRay operator. Build deploy/Dockerfile, set the image, then:
#
#     kubectl create secret generic baton --from-literal=api-key=...
#     kubectl apply -f deploy/cluster/kuberay.yaml
#
# This file passes Ray's schemas, but hasn't been launched. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
spec:
  upgradeStrategy:
    type: None # A second cluster's head would join the Service below before it could serve.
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
          terminationGracePeriodSeconds: 90
          containers:
            - name: ray
              image: &image registry.example.com/baton:0.1.0
              env:
                - name: BATON_API_KEY
                  valueFrom: {secretKeyRef: {name: baton, key: api-key}}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: prefill
        labels: {baton-role: prefill}
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template: &worker
          spec:
            terminationGracePeriodSeconds: 90
            containers:
              - name: ray
                image: *image
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                # KubeRay's own probe asks Serve's proxy, which is off.
                readinessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
      - groupName: decode
        labels: {baton-role: decode}
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template: *worker
---
# For clients. The Service that KubeRay makes follows Serve's proxy, and so stays empty.
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton-router}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 9000}

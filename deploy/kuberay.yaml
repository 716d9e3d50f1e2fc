# NOT RUN: this manifest has never been applied to a Kubernetes cluster. See docs/clusters.md.
#
# It expects the KubeRay operator, an image with Triptych installed, a volume claim called
# triptych-state, and a secret called triptych with the keys ray-token, api-key and admin-api-key.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: triptych
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # no workers here
    template:
      spec:
        volumes:
          - name: state
            persistentVolumeClaim: {claimName: triptych-state}
        containers:
          - name: head
            image: &image registry.example.com/triptych:0.1.0
            # The loop starts the server again if it exits, as it does until Ray is up.
            lifecycle:
              postStart:
                exec:
                  command:
                    - /bin/sh
                    - -c
                    - (while true; do triptych serve; sleep 5; done) > /proc/1/fd/1 2>&1 &
            env:
              - &auth-mode {name: RAY_AUTH_MODE, value: token}
              - &auth-token
                name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: triptych, key: ray-token}}
              - name: TRIPTYCH_API_KEY
                valueFrom: {secretKeyRef: {name: triptych, key: api-key}}
              - name: TRIPTYCH_ADMIN_API_KEY
                valueFrom: {secretKeyRef: {name: triptych, key: admin-api-key}}
              - {name: TRIPTYCH_RAY_ADDRESS, value: auto}
              - {name: TRIPTYCH_MODEL, value: stabilityai/stable-diffusion-xl-base-1.0}
              - {name: TRIPTYCH_HOST, value: 0.0.0.0}
              - {name: TRIPTYCH_STATE_DIR, value: /state}
              - {name: TRIPTYCH_DEVICE, value: cuda}
              - {name: TRIPTYCH_DENOISERS, value: "4"}
              - {name: TRIPTYCH_DENOISER_RESOURCES, value: large=1}
              - {name: TRIPTYCH_ENCODER_RESOURCES, value: small}
              - {name: TRIPTYCH_DECODER_RESOURCES, value: small}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: http, containerPort: 8000}
            volumeMounts:
              - {name: state, mountPath: /state}
            resources:
              limits: {cpu: "4", memory: 8Gi}
  workerGroupSpecs:
    - groupName: large
      replicas: 4
      rayStartParams:
        resources: '"{\"large\": 1}"'
      template:
        spec:
          nodeSelector: {example.com/gpu: h100} # your cluster's own label
          containers:
            - name: node
              image: *image
              env: [*auth-mode, *auth-token]
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
    - groupName: small
      replicas: 1
      rayStartParams:
        resources: '"{\"small\": 1}"'
      template:
        spec:
          nodeSelector: {example.com/gpu: l4}
          containers:
            - name: node
              image: *image
              env: [*auth-mode, *auth-token]
              resources:
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}

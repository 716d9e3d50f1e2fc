# NOT RUN: this manifest has never been applied to a Kubernetes cluster. See docs/guides/clusters.md.
#
# It expects the KubeRay operator, the image of the Dockerfile, a volume claim called
# triptych-state, and a secret called triptych with the keys ray-token, api-key and admin-api-key.
# A gated model also needs hf-token in that secret.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: triptych
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # no workers here
      include-dashboard: "false"
    template:
      spec:
        restartPolicy: Always
        # The image's user, who then owns the volumes.
        securityContext: &user {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
        terminationGracePeriodSeconds: 60
        volumes:
          - name: state
            persistentVolumeClaim: {claimName: triptych-state}
          - {name: ray-sockets, emptyDir: {}}
        containers:
          - name: head
            image: &image registry.example.com/triptych:0.1.0
            env:
              - &auth-mode {name: RAY_AUTH_MODE, value: token}
              - &auth-token
                name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: triptych, key: ray-token}}
              - &hub-token
                name: HF_TOKEN
                valueFrom: {secretKeyRef: {name: triptych, key: hf-token, optional: true}}
              - &priority {name: RAY_worker_niceness, value: "0"}
            ports:
              - {name: gcs-server, containerPort: 6379}
            # The operator's own probes need wget, and an agent that Ray without extras lacks.
            readinessProbe: &head-probe
              tcpSocket: {port: 6379}
              initialDelaySeconds: 10
              failureThreshold: 12
            livenessProbe: *head-probe
            # Ray stays until the server's jobs have had their grace period.
            lifecycle: &linger
              preStop: {exec: {command: [sleep, "40"]}}
            volumeMounts:
              - &sockets {name: ray-sockets, mountPath: /tmp/ray}
            resources:
              limits: {cpu: "2", memory: 4Gi}
          # In a container of its own it gets SIGTERM, and is started again until Ray is up.
          - name: server
            image: *image
            args: [serve]
            env:
              - *auth-mode
              - *auth-token
              - *hub-token
              - name: TRIPTYCH_API_KEY
                valueFrom: {secretKeyRef: {name: triptych, key: api-key}}
              - name: TRIPTYCH_ADMIN_API_KEY
                valueFrom: {secretKeyRef: {name: triptych, key: admin-api-key}}
              - {name: TRIPTYCH_RAY_ADDRESS, value: auto}
              - {name: TRIPTYCH_MODEL, value: stabilityai/stable-diffusion-xl-base-1.0}
              - {name: TRIPTYCH_HOST, value: 0.0.0.0}
              - {name: TRIPTYCH_STATE_DIR, value: /state/jobs}
              - {name: HF_HOME, value: /state/models}
              - {name: TRIPTYCH_DEVICE, value: cuda}
              - {name: TRIPTYCH_DENOISERS, value: "4"}
              - {name: TRIPTYCH_DENOISER_RESOURCES, value: large=1}
              - {name: TRIPTYCH_ENCODER_RESOURCES, value: small}
              - {name: TRIPTYCH_DECODER_RESOURCES, value: small}
            ports:
              - {name: http, containerPort: 8000}
            # It has no readiness probe: the nodes join through this pod, and so could never make
            # it ready.
            livenessProbe:
              httpGet: {path: /live, port: 8000}
              initialDelaySeconds: 20
              timeoutSeconds: 5
            volumeMounts:
              - *sockets
              - {name: state, mountPath: /state}
            resources:
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: large
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams:
        node-manager-port: "6380"
        resources: '"{\"large\": 1}"'
      template:
        spec:
          securityContext: *user
          terminationGracePeriodSeconds: 60
          nodeSelector: {example.com/gpu: h100} # your cluster's own label
          containers:
            - name: node
              image: *image
              env: [*auth-mode, *auth-token, *hub-token, *priority]
              lifecycle: *linger
              readinessProbe: &node-probe
                tcpSocket: {port: 6380}
                initialDelaySeconds: 10
                failureThreshold: 12
              livenessProbe: *node-probe
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
    - groupName: small
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams:
        node-manager-port: "6380"
        resources: '"{\"small\": 1}"'
      template:
        spec:
          securityContext: *user
          terminationGracePeriodSeconds: 60
          nodeSelector: {example.com/gpu: l4}
          containers:
            - name: node
              image: *image
              env: [*auth-mode, *auth-token, *hub-token, *priority]
              lifecycle: *linger
              readinessProbe: *node-probe
              livenessProbe: *node-probe
              resources:
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
---
apiVersion: v1
kind: Service
metadata:
  name: triptych
spec:
  selector: {ray.io/cluster: triptych, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000}

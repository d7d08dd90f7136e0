# A sweep as a KubeRay job. THIS FILE HAS NEVER BEEN RUN.
# The image needs steady-sweeps[vllm] and ray[default], with your conf/ and modules in its working folder.
# The secret holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and, for gated models, HF_TOKEN.
# The cache is a volume that many pods can write. Without it, each pod downloads the model and compiles vLLM's kernels.
# Turn on token authentication as your KubeRay version documents it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  entrypoint: >-
    sweeps run experiment=safety_ablation out=s3://YOUR_BUCKET/safety_ablation cluster.autoscaling=true cluster.gpus=1
    cluster.wait_s=1800
  backoffLimit: 3  # a new try computes only what is missing
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              envFrom: [{secretRef: {name: sweeps}}]
              resources: {limits: {cpu: 4, memory: 32Gi}}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                envFrom: [{secretRef: {name: sweeps}}]
                # A unit that needs several GPUs needs them in one pod.
                resources: {limits: {cpu: 8, memory: 96Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: 1}}
                env:
                  - {name: HF_HOME, value: /cache/huggingface}
                  - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
                volumeMounts: [{name: cache, mountPath: /cache}]
            volumes:
              - {name: cache, persistentVolumeClaim: {claimName: YOUR_CACHE}}

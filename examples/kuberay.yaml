# One sweep on Kubernetes, with KubeRay 1.6 or later. This file has not been launched.
# YOUR_IMAGE has Python 3.11, wget, your modules, and `pip install --constraint constraints.txt .`
# The run stays on the volume claim `wayfold-runs`, where a second attempt resumes it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: wayfold-sweep
spec:
  entrypoint: wayfold sweep --out /runs/sweep --resume
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Without a token, any pod that reaches the head could run code on the cluster.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: 2, memory: 4Gi}
              volumeMounts: [{name: runs, mountPath: /runs}]
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: wayfold-runs}
    workerGroupSpecs:
      - groupName: workers
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: {cpu: 4, memory: 6Gi}

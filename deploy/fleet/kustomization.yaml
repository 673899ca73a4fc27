# A fake fleet that runs on Kubernetes itself: one Pod for each shard of a scenario.
# Set the image and edit scenario.yaml, then: kubectl apply -k deploy/fleet
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpuplane-fleet
resources: [access.yaml, job.yaml]
images:
  - {name: gpuplane, newName: gpuplane, newTag: 0.1.0}
configMapGenerator:
  - {name: gpuplane-fleet, files: [kubeconfig, scenario.yaml]}
# The Job's `completions` is the only place that gives the number of shards.
replacements:
  - source: {kind: Job, fieldPath: spec.completions}
    targets:
      - select: {kind: Job}
        fieldPaths: [spec.parallelism]
      - select: {kind: Job}
        fieldPaths: [spec.template.spec.containers.0.args.2]
        options: {delimiter: /, index: 1}

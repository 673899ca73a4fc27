apiVersion: batch/v1
kind: Job
metadata: {name: fine-tune, namespace: research}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: example.com/fine-tune
          resources:
            requests: {cpu: 32, memory: 200Gi}
            limits: {gpu.deckhouse.io/train: 4}

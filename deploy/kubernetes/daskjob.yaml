# One run on the Dask operator. The secret "distmmf-s3" holds the AWS_* variables.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distmmf
spec:
  job:
    spec:
      restartPolicy: OnFailure
      activeDeadlineSeconds: 21600
      containers:
        - name: job
          image: &image registry.example.org/distmmf:0.2.0
          # The operator sets DASK_SCHEDULER_ADDRESS.
          command: [sh, -c, 'exec distmmf "$@" --scheduler "$DASK_SCHEDULER_ADDRESS"', sh]
          args: [insert, "s3://bucket/result.zarr", "s3://bucket/matrix.zarr", --json]
          envFrom: &credentials
            - secretRef: {name: distmmf-s3}
          resources: &resources
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
  cluster:
    spec:
      worker:
        replicas: 8
        spec:
          containers:
            - name: worker
              image: *image
              args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads=1, --memory-limit=3.5GiB]
              envFrom: *credentials
              resources: *resources
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler]
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
        service:
          type: ClusterIP
          selector: {dask.org/cluster-name: distmmf, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}

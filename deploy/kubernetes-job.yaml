# Four shards of one run as an Indexed Job. It has not been tried on a cluster.
#
#   START=$(($(date +%s) + 120)) envsubst '$START' < kubernetes-job.yaml | kubectl create -f -
#   abreast report /results/START/shard-* --out merged        # wherever the volume is mounted
#
# The start must leave time for every pod to be scheduled, pulled and through its preflight.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: abreast-
spec:
  completionMode: Indexed    # gives each pod its JOB_COMPLETION_INDEX
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 0    # a second try would be late, and one shard's failure must not end the others
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: abreast
          image: your-image-with-abreast
          command: [abreast]
          args: [run, chat, --engine, "http://vllm:8000", --shard, "4", --start, "$START", --out, /results/$START]
          resources:
            requests: { cpu: "2", memory: 1Gi }    # no CPU limit: throttling would make requests late
          volumeMounts:
            - { name: results, mountPath: /results }
      volumes:
        - name: results
          persistentVolumeClaim: { claimName: abreast-results }    # ReadWriteMany

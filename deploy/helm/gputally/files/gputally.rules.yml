# Alerts on gputally's metrics. docs/prometheus.md describes them.
# A verdict has already lasted for the daemon's own threshold when it is given, so "for" is on top of that.
groups:
  - name: gputally-jobs
    rules:
      - alert: GputallyIdleAllocation
        expr: |
          count without (device) (gputally_job_device_idle)
          * on (instance, job, job_id) group_left (uid) gputally_job_info
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "{{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ else }}Job {{ $labels.job_id }} of user {{ $labels.uid }}{{ end }} leaves {{ $value }} of its GPUs idle on {{ $labels.instance }}"
          description: "Run `gputally report JOB` on the node. The job could ask for fewer GPUs, or end."

      - alert: GputallyJobStalled
        expr: |
          gputally_job_verdict{verdict="stalled", group=""}
          * on (instance, job, job_id) group_left (uid) gputally_job_info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ else }}Job {{ $labels.job_id }} of user {{ $labels.uid }}{{ end }} is stalled on {{ $labels.instance }}"
          description: "Run `gputally report JOB` on the node for the call in which it waits."

      - alert: GputallyJobSpinning
        expr: |
          gputally_job_diagnosis{diagnosis="devices_spin"}
          * on (instance, job, job_id) group_left (uid) gputally_job_info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ else }}Job {{ $labels.job_id }} of user {{ $labels.uid }}{{ end }} makes no progress on {{ $labels.instance }}, and its GPUs spin"
          description: "Run `gputally report JOB` on the node. The job hangs in NCCL, unless it has a kernel that runs this long at low power."

      # One node cannot tell that a job of several is stalled: it says "waiting". The next rules join the nodes on
      # "group", which is a Kubernetes workload's name or else the job's ID. Only an ID has a colon.
      # This one gives the awaited operations that no peer has posted, or that meet another collective.
      - record: job_id:gputally_job_blocked_awaited:unmatched
        expr: |
          gputally_job_blocked_awaited
          unless (
            gputally_job_blocked_awaited
            <= on (job, namespace, group, channel) group_left ()
            min by (job, namespace, group, channel) (gputally_job_blocked_posted)
            unless on (job, namespace, group, channel, number)
            count by (job, namespace, group, channel, number) (
              group by (job, namespace, group, channel, number, call) (gputally_job_blocked_awaited)
            ) > 1
          )

      # Every node is blocked, some rank waits, no node, rank or member is missing, and each wait lacks an operation.
      - record: group:gputally_job_blocked_seconds:stalled
        expr: |
          min by (job, namespace, group) (gputally_job_blocked_seconds)
          >= max by (job, namespace, group) (gputally_job_blocked_threshold_seconds)
          and sum by (job, namespace, group) (gputally_job_blocked_waiters) > 0
          unless on (job, namespace, group)
          max by (job, namespace, group, of) (gputally_job_blocked_expected)
          != sum by (job, namespace, group, of) (gputally_job_blocked_seen)
          unless on (job, namespace, group)
          (gputally_job_blocked_awaited unless on (job, job_id, instance, wait) job_id:gputally_job_blocked_awaited:unmatched)

      - alert: GputallyJobStalled
        expr: |
          topk by (job, job_id) (1, group by (job, job_id, uid) (gputally_job_info))
          and on (job, job_id)
          label_replace(group:gputally_job_blocked_seconds:stalled{group=~".*:.*"}, "job_id", "$1", "group", "(.*)")
        for: 5m
        labels:
          severity: warning
          verdict: stalled
        annotations:
          summary: "Job {{ $labels.job_id }} of user {{ $labels.uid }} is stalled on all of its nodes"
          description: "Run `gputally report JOB --all-nodes`, or `--nodes LIST`, for the ranks at fault."

      # The pods of one workload give one alert, whether they are on one node or on several.
      - alert: GputallyJobStalled
        expr: |
          group:gputally_job_blocked_seconds:stalled{group!~".*:.*"}
          or group by (job, namespace, group) (gputally_job_verdict{verdict="stalled", group!=""})
        for: 5m
        labels:
          severity: warning
          verdict: stalled
        annotations:
          summary: "Workload {{ $labels.namespace }}/{{ $labels.group }} is stalled"
          description: "See its pods' Events, or run `gputally report NAMESPACE/GROUP --all-nodes`, for the ranks at fault."

      # This one is left for the jobs that the rules above cannot prove to be stalled.
      - alert: GputallyJobWaitingEverywhere
        expr: |
          count by (job, job_id) (gputally_job_verdict{verdict="waiting", job_id=~"(slurm|pbs|flux|lsf|sge):.*"})
          == count by (job, job_id) (gputally_job_verdict)
          > 1
        for: 25m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} makes no progress on any of its {{ $value }} nodes"
          description: "Run `gputally report JOB --all-nodes`, or `--nodes LIST`, to tell a stall from one rank's long step."

      - alert: GputallyJobWaitingEverywhere
        expr: |
          count by (job, namespace, group) (gputally_job_verdict{verdict="waiting", group!=""})
          == count by (job, namespace, group) (gputally_job_verdict)
          > 1
        for: 25m
        labels:
          severity: warning
        annotations:
          summary: "Workload {{ $labels.namespace }}/{{ $labels.group }} makes no progress in any of its {{ $value }} pods"
          description: "Run `gputally report NAMESPACE/GROUP --all-nodes` to tell a stall from one rank's long step."

  - name: gputally-devices
    rules:
      - alert: GputallyDeviceLost
        expr: gputally_device_health{state=~"lost|unresponsive"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.device }} on {{ $labels.instance }} is {{ $labels.state }}"
          description: "Drain the node. `gputally gpus --long` and `dmesg` give the cause."

      - alert: GputallyDeviceDegraded
        expr: gputally_device_health{state="degraded"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.device }} on {{ $labels.instance }} has a hardware fault"
          description: "`gputally gpus --long` names it."

      - alert: GputallyDriverFailed
        expr: gputally_driver_state{state=~"failed|starting"} == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "The {{ $labels.vendor }} driver on {{ $labels.instance }} cannot be read"
          description: "Run `gputally doctor` on the node."

  - name: gputally-daemon
    rules:
      # This takes the scrape job to be named "gputally".
      - alert: GputallyDown
        expr: up{job="gputally"} == 0 or gputally_snapshot_age_seconds > 30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "gputally on {{ $labels.instance }} gives no figures"
          description: "Run `gputally doctor` on the node."

      - alert: GputallyHistoryFailing
        expr: gputally_history_state{state="failing"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "gputally on {{ $labels.instance }} cannot save ended jobs"
          description: "Run `gputally doctor` on the node."

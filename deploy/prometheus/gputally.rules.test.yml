# Run with `promtool test rules gputally.rules.test.yml`.
rule_files: [gputally.rules.yml]
evaluation_interval: 1m

tests:
  - name: idle devices alert once for each job, until it ends
    interval: 1m
    input_series:
      - series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:7", uid="1000"}'
        values: "1x30 stale"
      - series: 'gputally_job_device_idle{job="gputally", instance="n1", job_id="slurm:7", device="GPU-a"}'
        values: "1x30 stale"
      - series: 'gputally_job_device_idle{job="gputally", instance="n1", job_id="slurm:7", device="GPU-b"}'
        values: "1x30 stale"
      - series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:8", uid="1001"}'
        values: "1x40"
      - series: 'gputally_job_device_idle{job="gputally", instance="n1", job_id="slurm:8", device="GPU-c"}'
        values: "1x15 stale"
    alert_rule_test:
      - { alertname: GputallyIdleAllocation, eval_time: 19m }
      - alertname: GputallyIdleAllocation
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, instance: n1, job_id: "slurm:7", uid: "1000" }
            exp_annotations:
              summary: "Job slurm:7 of user 1000 leaves 2 of its GPUs idle on n1"
              description: "Run `gputally report JOB` on the node. The job could ask for fewer GPUs, or end."
      - { alertname: GputallyIdleAllocation, eval_time: 32m }

  - name: a stall alerts, and a wait on one node does not
    interval: 1m
    input_series:
      - series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:7", uid="1000"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n1", job_id="slurm:7", verdict="stalled"}'
        values: "1x10 stale"
      - series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:8", uid="1000"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n1", job_id="slurm:8", verdict="waiting"}'
        values: "1x40"
    alert_rule_test:
      - { alertname: GputallyJobStalled, eval_time: 4m }
      - alertname: GputallyJobStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, instance: n1, job_id: "slurm:7", uid: "1000", verdict: stalled }
            exp_annotations:
              summary: "Job slurm:7 of user 1000 is stalled on n1"
              description: "Run `gputally report JOB` on the node for the call in which it waits."
      - { alertname: GputallyJobStalled, eval_time: 12m }
      - { alertname: GputallyJobWaitingEverywhere, eval_time: 30m }

  - name: devices that keep spinning alert, and other waits do not
    interval: 1m
    input_series:
      - { series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:7", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_diagnosis{job="gputally", instance="n1", job_id="slurm:7", diagnosis="devices_spin"}', values: "1x20" }
      - { series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:8", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_diagnosis{job="gputally", instance="n1", job_id="slurm:8", diagnosis="blocker_waits"}', values: "1x20" }
    alert_rule_test:
      - { alertname: GputallyJobSpinning, eval_time: 9m }
      - alertname: GputallyJobSpinning
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, instance: n1, job_id: "slurm:7", uid: "1000", diagnosis: devices_spin }
            exp_annotations:
              summary: "Job slurm:7 of user 1000 makes no progress on n1, and its GPUs spin"
              description: "Run `gputally report JOB` on the node. The job hangs in NCCL, unless it has a kernel that runs this long at low power."

  - name: a job of several nodes is stalled only if every node is blocked and no wait is matched
    interval: 1m
    input_series:
      # One rank waits for a second message, of which the other has sent only the first.
      - { series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:1", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1", of="nodes"}', values: "2x20" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1", wait="0", channel="world", number="5", call="MPI_Barrier"}', values: "5x20" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1", channel="world"}', values: "5x20" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n1", job_id="slurm:1", group="slurm:1", channel="sent"}', values: "1x20" }
      - { series: 'gputally_job_info{job="gputally", instance="n2", job_id="slurm:1", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n2", job_id="slurm:1", group="slurm:1"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n2", job_id="slurm:1", group="slurm:1"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n2", job_id="slurm:1", group="slurm:1"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n2", job_id="slurm:1", group="slurm:1", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n2", job_id="slurm:1", group="slurm:1", of="nodes"}', values: "2x20" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n2", job_id="slurm:1", group="slurm:1", wait="0", channel="sent", number="2"}', values: "2x20" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n2", job_id="slurm:1", group="slurm:1", channel="world"}', values: "4x20" }
      # Two different collectives meet.
      - { series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:2", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n1", job_id="slurm:2", group="slurm:2"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n1", job_id="slurm:2", group="slurm:2"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n1", job_id="slurm:2", group="slurm:2"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n1", job_id="slurm:2", group="slurm:2", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n1", job_id="slurm:2", group="slurm:2", of="nodes"}', values: "2x20" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n1", job_id="slurm:2", group="slurm:2", wait="0", channel="world", number="5", call="MPI_Barrier"}', values: "5x20" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n1", job_id="slurm:2", group="slurm:2", channel="world"}', values: "5x20" }
      - { series: 'gputally_job_info{job="gputally", instance="n2", job_id="slurm:2", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n2", job_id="slurm:2", group="slurm:2"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n2", job_id="slurm:2", group="slurm:2"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n2", job_id="slurm:2", group="slurm:2"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n2", job_id="slurm:2", group="slurm:2", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n2", job_id="slurm:2", group="slurm:2", of="nodes"}', values: "2x20" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n2", job_id="slurm:2", group="slurm:2", wait="0", channel="world", number="5", call="MPI_Allreduce"}', values: "5x20" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n2", job_id="slurm:2", group="slurm:2", channel="world"}', values: "5x20" }
      # Both are in one slow collective.
      - { series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:3", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n1", job_id="slurm:3", group="slurm:3"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n1", job_id="slurm:3", group="slurm:3"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n1", job_id="slurm:3", group="slurm:3"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n1", job_id="slurm:3", group="slurm:3", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n1", job_id="slurm:3", group="slurm:3", of="nodes"}', values: "2x20" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n1", job_id="slurm:3", group="slurm:3", wait="0", channel="world", number="5", call="MPI_Allreduce"}', values: "5x20" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n1", job_id="slurm:3", group="slurm:3", channel="world"}', values: "5x20" }
      - { series: 'gputally_job_info{job="gputally", instance="n2", job_id="slurm:3", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n2", job_id="slurm:3", group="slurm:3"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n2", job_id="slurm:3", group="slurm:3"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n2", job_id="slurm:3", group="slurm:3"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n2", job_id="slurm:3", group="slurm:3", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n2", job_id="slurm:3", group="slurm:3", of="nodes"}', values: "2x20" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n2", job_id="slurm:3", group="slurm:3", wait="0", channel="world", number="5", call="MPI_Allreduce"}', values: "5x20" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n2", job_id="slurm:3", group="slurm:3", channel="world"}', values: "5x20" }
      # The third node is missing.
      - { series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:4", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n1", job_id="slurm:4", group="slurm:4"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n1", job_id="slurm:4", group="slurm:4"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n1", job_id="slurm:4", group="slurm:4"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n1", job_id="slurm:4", group="slurm:4", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n1", job_id="slurm:4", group="slurm:4", of="nodes"}', values: "3x20" }
      - { series: 'gputally_job_info{job="gputally", instance="n2", job_id="slurm:4", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n2", job_id="slurm:4", group="slurm:4"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n2", job_id="slurm:4", group="slurm:4"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n2", job_id="slurm:4", group="slurm:4"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n2", job_id="slurm:4", group="slurm:4", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n2", job_id="slurm:4", group="slurm:4", of="nodes"}', values: "3x20" }
      # One node's threshold is longer than the other has been blocked.
      - { series: 'gputally_job_info{job="gputally", instance="n1", job_id="slurm:5", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n1", job_id="slurm:5", group="slurm:5"}', values: "300+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n1", job_id="slurm:5", group="slurm:5"}', values: "300x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n1", job_id="slurm:5", group="slurm:5"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n1", job_id="slurm:5", group="slurm:5", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n1", job_id="slurm:5", group="slurm:5", of="nodes"}', values: "2x20" }
      - { series: 'gputally_job_info{job="gputally", instance="n2", job_id="slurm:5", uid="1000"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n2", job_id="slurm:5", group="slurm:5"}', values: "3600+60x20" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n2", job_id="slurm:5", group="slurm:5"}', values: "3600x20" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n2", job_id="slurm:5", group="slurm:5"}', values: "1x20" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n2", job_id="slurm:5", group="slurm:5", of="nodes"}', values: "1x20" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n2", job_id="slurm:5", group="slurm:5", of="nodes"}', values: "2x20" }
    alert_rule_test:
      - { alertname: GputallyJobStalled, eval_time: 4m }
      - alertname: GputallyJobStalled
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, job_id: "slurm:1", uid: "1000", verdict: stalled }
            exp_annotations:
              summary: "Job slurm:1 of user 1000 is stalled on all of its nodes"
              description: "Run `gputally report JOB --all-nodes`, or `--nodes LIST`, for the ranks at fault."
          - exp_labels: { severity: warning, job: gputally, job_id: "slurm:2", uid: "1000", verdict: stalled }
            exp_annotations:
              summary: "Job slurm:2 of user 1000 is stalled on all of its nodes"
              description: "Run `gputally report JOB --all-nodes`, or `--nodes LIST`, for the ranks at fault."

  - name: a job of several nodes alerts only if all of them wait
    interval: 1m
    input_series:
      - series: 'gputally_job_verdict{job="gputally", instance="n1", job_id="slurm:7", verdict="waiting"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n2", job_id="slurm:7", verdict="waiting"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n1", job_id="slurm:8", verdict="waiting"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n2", job_id="slurm:8", verdict="waiting"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n3", job_id="slurm:8", verdict="computing"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n1", job_id="session:3", verdict="waiting"}'
        values: "1x40"
      - series: 'gputally_job_verdict{job="gputally", instance="n2", job_id="session:3", verdict="waiting"}'
        values: "1x40"
    alert_rule_test:
      - { alertname: GputallyJobWaitingEverywhere, eval_time: 24m }
      - alertname: GputallyJobWaitingEverywhere
        eval_time: 26m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, job_id: "slurm:7" }
            exp_annotations:
              summary: "Job slurm:7 makes no progress on any of its 2 nodes"
              description: "Run `gputally report JOB --all-nodes`, or `--nodes LIST`, to tell a stall from one rank's long step."

  - name: the pods of a workload give one alert, and are never joined across namespaces
    interval: 1m
    input_series:
      # A deadlock of two pods on two nodes.
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train"}', values: "300+60x40" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train"}', values: "300x40" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train"}', values: "1x40" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train", of="ranks"}', values: "1x40" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train", of="ranks"}', values: "2x40" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train", channel="torch"}', values: "1x40" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train", wait="0", channel="torch", number="1", call="recv:4"}', values: "1x40" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train"}', values: "300+60x40" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train"}', values: "300x40" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train"}', values: "1x40" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train", of="ranks"}', values: "1x40" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train", of="ranks"}', values: "2x40" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train", channel="torch"}', values: "1x40" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train", wait="0", channel="torch", number="1", call="barrier:9"}', values: "1x40" }
      - { series: 'gputally_job_verdict{job="gputally", instance="n1", job_id="k8s:a1", namespace="a", group="train", verdict="waiting"}', values: "1x40" }
      - { series: 'gputally_job_verdict{job="gputally", instance="n2", job_id="k8s:a2", namespace="a", group="train", verdict="waiting"}', values: "1x40" }
      # Half of a workload in each of two namespaces.
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n1", job_id="k8s:b1", namespace="b", group="train"}', values: "300+60x40" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n1", job_id="k8s:b1", namespace="b", group="train"}', values: "300x40" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n1", job_id="k8s:b1", namespace="b", group="train"}', values: "1x40" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n1", job_id="k8s:b1", namespace="b", group="train", of="ranks"}', values: "1x40" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n1", job_id="k8s:b1", namespace="b", group="train", of="ranks"}', values: "2x40" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n1", job_id="k8s:b1", namespace="b", group="train", channel="torch"}', values: "1x40" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n1", job_id="k8s:b1", namespace="b", group="train", wait="0", channel="torch", number="1", call="recv:4"}', values: "1x40" }
      - { series: 'gputally_job_blocked_seconds{job="gputally", instance="n2", job_id="k8s:c2", namespace="c", group="train"}', values: "300+60x40" }
      - { series: 'gputally_job_blocked_threshold_seconds{job="gputally", instance="n2", job_id="k8s:c2", namespace="c", group="train"}', values: "300x40" }
      - { series: 'gputally_job_blocked_waiters{job="gputally", instance="n2", job_id="k8s:c2", namespace="c", group="train"}', values: "1x40" }
      - { series: 'gputally_job_blocked_seen{job="gputally", instance="n2", job_id="k8s:c2", namespace="c", group="train", of="ranks"}', values: "1x40" }
      - { series: 'gputally_job_blocked_expected{job="gputally", instance="n2", job_id="k8s:c2", namespace="c", group="train", of="ranks"}', values: "2x40" }
      - { series: 'gputally_job_blocked_posted{job="gputally", instance="n2", job_id="k8s:c2", namespace="c", group="train", channel="torch"}', values: "1x40" }
      - { series: 'gputally_job_blocked_awaited{job="gputally", instance="n2", job_id="k8s:c2", namespace="c", group="train", wait="0", channel="torch", number="1", call="barrier:9"}', values: "1x40" }
      # Two pods whose daemons have found the stall.
      - { series: 'gputally_job_verdict{job="gputally", instance="n1", job_id="k8s:d1", namespace="d", group="train", verdict="stalled"}', values: "1x40" }
      - { series: 'gputally_job_verdict{job="gputally", instance="n2", job_id="k8s:d2", namespace="d", group="train", verdict="stalled"}', values: "1x40" }
    alert_rule_test:
      - alertname: GputallyJobStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, namespace: a, group: train, verdict: stalled }
            exp_annotations:
              summary: "Workload a/train is stalled"
              description: "See its pods' Events, or run `gputally report NAMESPACE/GROUP --all-nodes`, for the ranks at fault."
          - exp_labels: { severity: warning, job: gputally, namespace: d, group: train, verdict: stalled }
            exp_annotations:
              summary: "Workload d/train is stalled"
              description: "See its pods' Events, or run `gputally report NAMESPACE/GROUP --all-nodes`, for the ranks at fault."
      - alertname: GputallyJobWaitingEverywhere
        eval_time: 26m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, namespace: a, group: train }
            exp_annotations:
              summary: "Workload a/train makes no progress in any of its 2 pods"
              description: "Run `gputally report NAMESPACE/GROUP --all-nodes` to tell a stall from one rank's long step."

  - name: a lost or faulty device alerts, and a released one or a blink does not
    interval: 1m
    input_series:
      - series: 'gputally_device_health{job="gputally", instance="n1", device="GPU-a", state="lost"}'
        values: "0x4 1x20"
      - series: 'gputally_device_health{job="gputally", instance="n1", device="GPU-b", state="unresponsive"}'
        values: "0x5 1 0x20"
      - series: 'gputally_device_health{job="gputally", instance="n1", device="GPU-c", state="released"}'
        values: "1x25"
      - series: 'gputally_device_health{job="gputally", instance="n1", device="GPU-d", state="degraded"}'
        values: "1x25"
    alert_rule_test:
      - { alertname: GputallyDeviceLost, eval_time: 6m }
      - alertname: GputallyDeviceLost
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, job: gputally, instance: n1, device: GPU-a, state: lost }
            exp_annotations:
              summary: "GPU GPU-a on n1 is lost"
              description: "Drain the node. `gputally gpus --long` and `dmesg` give the cause."
      - { alertname: GputallyDeviceDegraded, eval_time: 4m }
      - alertname: GputallyDeviceDegraded
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, instance: n1, device: GPU-d, state: degraded }
            exp_annotations:
              summary: "GPU GPU-d on n1 has a hardware fault"
              description: "`gputally gpus --long` names it."

  - name: a failed driver or history alerts, and an absent driver does not
    interval: 1m
    input_series:
      - series: 'gputally_driver_state{job="gputally", instance="n1", vendor="nvidia", state="failed"}'
        values: "1x20"
      - series: 'gputally_driver_state{job="gputally", instance="n1", vendor="amd", state="absent"}'
        values: "1x20"
      - series: 'gputally_history_state{job="gputally", instance="n1", state="failing"}'
        values: "1x20"
      - series: 'gputally_history_state{job="gputally", instance="n2", state="failing"}'
        values: "0x20"
    alert_rule_test:
      - alertname: GputallyDriverFailed
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, job: gputally, instance: n1, vendor: nvidia, state: failed }
            exp_annotations:
              summary: "The nvidia driver on n1 cannot be read"
              description: "Run `gputally doctor` on the node."
      - alertname: GputallyHistoryFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, instance: n1, state: failing }
            exp_annotations:
              summary: "gputally on n1 cannot save ended jobs"
              description: "Run `gputally doctor` on the node."

  - name: a daemon that is down or has stopped collecting alerts
    interval: 1m
    input_series:
      - series: 'up{job="gputally", instance="n1"}'
        values: "0x7 1x20"
      - series: 'gputally_snapshot_age_seconds{job="gputally", instance="n2"}'
        values: "1x10 60+60x10"
    alert_rule_test:
      - alertname: GputallyDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, instance: n1 }
            exp_annotations:
              summary: "gputally on n1 gives no figures"
              description: "Run `gputally doctor` on the node."
      - { alertname: GputallyDown, eval_time: 10m }
      - alertname: GputallyDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: gputally, instance: n2 }
            exp_annotations:
              summary: "gputally on n2 gives no figures"
              description: "Run `gputally doctor` on the node."

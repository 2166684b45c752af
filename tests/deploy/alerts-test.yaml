rule_files: [../../deploy/observability/alerts.yaml]
tests:
  - name: a frozen bed alerts once across replicas, outlasts a restart, and stops after the thaw
    interval: 1m
    input_series:
      - {series: 'bedkeeper_bed_frozen{bed="bed-a",instance="one"}', values: 1x8 stale 1x20 stale}
      - {series: 'bedkeeper_bed_frozen{bed="bed-a",instance="two"}', values: 1x8 stale 1x20 stale}
      - {series: 'bedkeeper_bed_frozen{bed="brief",instance="one"}', values: 1x5 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: BedFrozen, exp_alerts: []}
      - eval_time: 16m
        alertname: BedFrozen
        exp_alerts:
          - exp_labels: {bed: bed-a, severity: warning}
            exp_annotations:
              summary: bed-a is frozen, so nobody can use it.
              description: "`bedkeeper bed show bed-a` says why."
      - {eval_time: 35m, alertname: BedFrozen, exp_alerts: []}
  - name: a bed that stays unhealthy, uncleaned or unchecked alerts, and one that soon returns does not
    interval: 1m
    input_series:
      - {series: 'bedkeeper_bed_unhealthy{bed="bed-a",instance="one"}', values: 1x8 stale 1x40 stale}
      - {series: 'bedkeeper_bed_unhealthy{bed="brief",instance="one"}', values: 1x5 stale}
      - {series: 'bedkeeper_bed_cleaning_seconds{bed="bed-b",instance="one"}', values: 0+60x50 stale}
      - {series: 'bedkeeper_bed_cleaning_seconds{bed="thawed",instance="one"}', values: _x40 9000+60x8 stale}
      - {series: 'bedkeeper_oldest_check_seconds{instance="one"}', values: 3000+60x50 30x10}
    alert_rule_test:
      - {eval_time: 14m, alertname: BedUnhealthy, exp_alerts: []}
      - eval_time: 16m
        alertname: BedUnhealthy
        exp_alerts:
          - exp_labels: {bed: bed-a, severity: warning}
            exp_annotations:
              summary: bed-a is unhealthy, so only maintenance can have it.
              description: "`bedkeeper bed show bed-a` says why."
      - {eval_time: 44m, alertname: BedCleaningTooLong, exp_alerts: []}
      - eval_time: 47m
        alertname: BedCleaningTooLong
        exp_alerts:
          - exp_labels: {bed: bed-b, severity: warning}
            exp_annotations:
              summary: bed-b has not been cleaned since its last lease, so nobody can use it.
              description: "`bedkeeper bed show bed-b` gives the next step."
      - {eval_time: 24m, alertname: BedChecksStale, exp_alerts: []}
      - eval_time: 27m
        alertname: BedChecksStale
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A free bed has not been checked for over an hour.
              description: "`bedkeeper bed list` says when each bed was checked."
      - {eval_time: 55m, alertname: BedUnhealthy, exp_alerts: []}
      - {eval_time: 55m, alertname: BedCleaningTooLong, exp_alerts: []}
      - {eval_time: 55m, alertname: BedChecksStale, exp_alerts: []}
  - name: a closed lab alerts until it is reopened
    interval: 1m
    input_series:
      - {series: 'bedkeeper_lab_closed{instance="one"}', values: 0 1 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: LabClosed, exp_alerts: []}
      - eval_time: 1m
        alertname: LabClosed
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The database was restored or failed over, and the lab grants nothing until it is reopened.
              description: "`bedkeeper lab status` gives the next step."
      - {eval_time: 2m, alertname: LabClosed, exp_alerts: []}
  - name: an unknown alerts after an hour
    interval: 1m
    input_series:
      - {series: 'bedkeeper_oldest_unknown_seconds{instance="one"}', values: 0+60x70 0x5}
    alert_rule_test:
      - {eval_time: 59m, alertname: JobUnknownTooLong, exp_alerts: []}
      - eval_time: 61m
        alertname: JobUnknownTooLong
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A job's outcome has been unknown for 1h 1m 0s.
              description: "`bedkeeper job list --open` finds it, and `bedkeeper job status JOB` gives the next step."
      - {eval_time: 73m, alertname: JobUnknownTooLong, exp_alerts: []}
  - name: an absent agent alerts until it is back, and a restart does not
    interval: 1m
    input_series:
      - {series: 'bedkeeper_agent_absent{agent="rack-1",instance="one"}', values: 0 1x10 0x5}
      - {series: 'bedkeeper_agent_absent{agent="rack-2",instance="one"}', values: 0x5 1x2 0x8}
    alert_rule_test:
      - {eval_time: 5m, alertname: AgentAbsent, exp_alerts: []}
      - eval_time: 9m
        alertname: AgentAbsent
        exp_alerts:
          - exp_labels: {agent: rack-1, severity: warning}
            exp_annotations:
              summary: The agent rack-1 is absent, so nobody can reach its devices.
              description: "`bedkeeper agent list` says where it was last seen."
      - {eval_time: 12m, alertname: AgentAbsent, exp_alerts: []}
  - name: a hub that cannot be seen alerts
    interval: 1m
    input_series:
      - {series: 'up{job="bedkeeper",instance="one"}', values: 1x2 0x10}
      - {series: 'bedkeeper_state_readable{instance="two"}', values: 1x2 0x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: BedkeeperServiceDown, exp_alerts: []}
      - eval_time: 10m
        alertname: BedkeeperServiceDown
        exp_alerts:
          - exp_labels: {job: bedkeeper, instance: one, severity: critical}
            exp_annotations: {summary: one cannot be scraped.}
      - eval_time: 10m
        alertname: BedkeeperStateUnreadable
        exp_alerts:
          - exp_labels: {instance: two, severity: critical}
            exp_annotations: {summary: two cannot reach the database or another service.}

# Every replica reports the same state, hence max. The scrape job must be named "bedkeeper".
groups:
  - name: bedkeeper
    rules:
      - alert: BedFrozen
        # Over a few minutes, so that a restart of the orchestrator does not start the wait again.
        expr: max by (bed) (max_over_time(bedkeeper_bed_frozen[2m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.bed }} is frozen, so nobody can use it."
          description: "`bedkeeper bed show {{ $labels.bed }}` says why."
      - alert: BedUnhealthy
        expr: max by (bed) (max_over_time(bedkeeper_bed_unhealthy[2m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.bed }} is unhealthy, so only maintenance can have it."
          description: "`bedkeeper bed show {{ $labels.bed }}` says why."
      - alert: BedCleaningTooLong
        expr: max by (bed) (bedkeeper_bed_cleaning_seconds) > 1800
        # Cleaning that waited for a freeze or for maintenance is old as soon as it begins.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.bed }} has not been cleaned since its last lease, so nobody can use it."
          description: "`bedkeeper bed show {{ $labels.bed }}` gives the next step."
      - alert: BedChecksStale
        expr: max(bedkeeper_oldest_check_seconds) > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A free bed has not been checked for over an hour."
          description: "`bedkeeper bed list` says when each bed was checked."
      - alert: LabClosed
        expr: max(bedkeeper_lab_closed) > 0
        labels: {severity: critical}
        annotations:
          summary: "The database was restored or failed over, and the lab grants nothing until it is reopened."
          description: "`bedkeeper lab status` gives the next step."
      - alert: JobUnknownTooLong
        expr: max(bedkeeper_oldest_unknown_seconds) > 3600
        labels: {severity: critical}
        annotations:
          summary: "A job's outcome has been unknown for {{ $value | humanizeDuration }}."
          description: "`bedkeeper job list --open` finds it, and `bedkeeper job status JOB` gives the next step."
      - alert: AgentAbsent
        expr: max by (agent) (min_over_time(bedkeeper_agent_absent[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent {{ $labels.agent }} is absent, so nobody can reach its devices."
          description: "`bedkeeper agent list` says where it was last seen."
      # Without these two, the others would be silent just when the hub is in trouble.
      - alert: BedkeeperServiceDown
        expr: up{job="bedkeeper"} == 0 or absent(up{job="bedkeeper"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.instance \"Bedkeeper\" }} cannot be scraped."
      - alert: BedkeeperStateUnreadable
        expr: bedkeeper_state_readable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the database or another service."

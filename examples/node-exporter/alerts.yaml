# For rule_files in prometheus.yml.
groups:
  - name: preflight
    rules:
      - alert: GpuNodeFault
        expr: preflight_node_fault == 1
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} needs an admin: run `preflight check` there"
      - alert: GpuNodeWarning
        expr: preflight_node_warnings > 0
        for: 15m
        annotations:
          summary: "{{ $labels.instance }} warns in {{ $labels.check }}: run `preflight check` there"
      - alert: PreflightStale
        expr: time() - node_textfile_mtime_seconds{file=~".*preflight.prom"} > 1800
        annotations:
          summary: "{{ $labels.instance }} has not been checked for 30 minutes"

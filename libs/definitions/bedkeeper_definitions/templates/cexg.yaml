# For cexg, 0.4.0 and later, whose payload is one xlsx workbook. It follows cexg's source, and has not met a real one.
schema: executor-definition@1
target: https://gateway.example:8443/mcp
credential: ${secret:gateway}
# One holder for the bed, since `cexg journal-gc` frees the records of only one holder at a time.
actor: {header: X-Circle-Hub-Actor, pattern: "[A-Za-z0-9][A-Za-z0-9._@/-]{0,127}", per: bed}
refused_tools: [init_device]
success: /ok
error: /error

lease:
  acquire: {tool: lease_acquire}
  keep: {tool: lease_heartbeat, bind: {lease_id: lease.id, token: lease.token}}
  release: {tool: lease_release, bind: {lease_id: lease.id, token: lease.token}}
  values: {id: /lease_id, token: /token}
  renewed: /renewed
  keep_every: 30s

# Without this call, the lab's result database files the run under the build in cexg's configuration.
prepare:
  tool: env_prepare
  since: "0.4.4"
  timeout: 5m
  bind: {lease_id: lease.id, token: lease.token}
  ready: /ready
  checks: /checks
  passed: /ok

submit:
  tool: case_submit
  timeout: 5m
  bind: {lease_id: lease.id, token: lease.token, request_id: request_id, not_after: not_after, xlsx_b64: bundle}
  bind_since:
    "0.4.3": {dispatch_sequence: sequence, sequence_scope: scope}
receipt:
  request_id: /request_id
  digest: /sha256
  task_id: /task_id
  stage: /stage
  reached_device: /reached_device
  deadline_stage: admission
  deadline_ignored: /not_after_ignored
  stages:
    admission: target_rejected
    lease: target_rejected
    precheck: target_rejected
    bed_busy: target_rejected
    staging: target_rejected
    launch: target_rejected
    duplicate: unknown
    collected: unknown
    interrupted: unknown
    redaction: unknown

request: {tool: case_request, bind: {request_id: request_id}}
reconciliation:
  found: /found
  request_id: /request_id
  state: /state
  stage: /stage
  reached_device: /reached_device
  digest: /xlsx_sha256
  task_id: /task_id
  journal_id: /journal_id
  subject: /subject
  gateway_time: /gateway_time
  gc_before: /gc_before
  states: {received: admitting, starting: admitting, started: started, rejected: refused, not_started: never_started}
deadline: 2m
clock_skew_ms: 5000
retry_safety: never_resend
read_retry_when:
  - {pointer: /stage, values: [lease, bed_busy, null]}

status:
  tool: case_status
  bind: {task_id: task_id}
  state: /state
  exit_code: /rc
  log: /log_tail
  states: {running: running, done: done, lost: lost}
  # Of timeout(1). It gives 137 for a run that it had to kill, but so does the kernel's out-of-memory killer.
  timeout_codes: [124]
  # pytest's own.
  settled_codes: [0, 1, 2, 3, 4, 5]
results:
  tool: case_results
  timeout: 3m
  bind: {task_id: task_id}
  channel: /channel
  ready: ready
  request_id: /request_id
  task_id: /task_id
  digest: /xlsx_sha256
  ownership: /ownership
  own_directory: staging_directory
  cases: /cases
  case: {id: /case_id, result: /result, log: /log, stale: /log_stale, sessions: /sessions}
  words: {PASS: pass, FAIL: fail}
  end_marker: "end case: "

topology:
  tool: bed_topology
  # It would otherwise answer from a cache that never expires. The hosts may take 240 s, and each device 90 s.
  arguments: {refresh: true}
  timeout: 20m
  bind: {lease_id: lease.id, token: lease.token}
  export: [topology, services, observation]
  devices: /topology/devices
probe:
  tool: probe_show
  timeout: 2m
  bind: {lease_id: lease.id, token: lease.token, command: command, device_index: device_index}
  output: /output
  truncated: /truncated
  rejected: /syntax_error
probes:
  build:
    command: show version
    pattern: '(?im)^[ \t]*Software Version[ \t]*:[ \t]*(\S.*)$'
    # A device says "Vendor Beta.X-1.10.5", where cexg says Vendor_Beta_X_1_10_5.
    rewrite:
      - {pattern: '[^0-9A-Za-z_]+', to: _}
      - {pattern: '^_+|_+$', to: ""}
      - {pattern: '^(?=[0-9])', to: b_}
    expect: ${job.build}
  addresses:
    command: show ip address
    # Such as: ip address "port1" 192.0.2.70 255.255.255.0
    pattern: '(?m)^[ \t]*ip address "[^"]+"[ \t]+(\S+[ \t]+\S+)'
    rewrite: [{pattern: '\s+', to: /}]
    expect: ${seat.addresses}
seats: []

# From 0.4.4. It reboots the devices, and is called only once install-build is listed under changes.
change:
  tool: build_install
  timeout: 5m
  bind:
    lease_id: lease.id
    token: lease.token
    request_id: request_id
    install_b64: bundle
    dispatch_sequence: sequence
    sequence_scope: scope
  upgrade: install-build
  settled_codes: [0, 1]
  has_cases: true
  # An image's name cannot be worked out from a build's, so list each build that may be installed. For example:
  # Vendor_Beta_X_1_10_6: {schema: bed-install@1, build: Beta_X-1_10_6, image: Vendor-Beta_X-1_10_6.click}
  documents: {}
changes: []
side_effects:
  - {name: whatever the workbook and its fixtures do to the devices}
premises: {}

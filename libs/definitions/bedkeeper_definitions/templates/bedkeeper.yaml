# For Bedkeeper's own gateway.
schema: executor-definition@1
target: https://gateway.example:7450/mcp
credential: ${secret:gateway}
actor: {header: X-Circle-Hub-Actor, pattern: "[A-Za-z0-9][A-Za-z0-9._@/-]{0,127}"}
refused_tools: [init_device]
success: /ok
error: /error

lease:
  acquire: {tool: lease_acquire}
  keep: {tool: lease_heartbeat, bind: {lease_id: lease.id, token: lease.token}}
  release: {tool: lease_release, bind: {lease_id: lease.id, token: lease.token}}
  values: {id: /lease_id, token: /token}
  keep_every: 60s

upload:
  tool: bundle_upload
  bind: {lease_id: lease.id, token: lease.token, bundle_sha256: digest, offset: offset, part_b64: part}
upload_image:
  tool: image_upload
  bind: {lease_id: lease.id, token: lease.token, image_sha256: digest, offset: offset, part_b64: part}
submit:
  tool: case_submit
  timeout: 5m
  bind:
    lease_id: lease.id
    token: lease.token
    request_id: request_id
    not_after: not_after
    bundle_b64: bundle
    uploaded: uploaded
    bundle_sha256: digest
    context: context
    args: arguments
    time_limit_s: time_limit_s
receipt:
  request_id: /request_id
  digest: /sha256
  task_id: /task_id
  stage: /stage
  reached_device: /reached_device
  deadline_stage: admission
  stages:
    admission: target_rejected
    lease: target_rejected
    precheck: target_rejected
    bed_busy: target_rejected
    staging: target_rejected
    launch: target_rejected

request: {tool: case_request, bind: {request_id: request_id}}
reconciliation:
  found: /found
  request_id: /request_id
  state: /state
  stage: /stage
  reached_device: /reached_device
  digest: /bundle_sha256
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
  - {pointer: /stage, values: [lease, bed_busy, device, null]}

status:
  tool: case_status
  bind: {task_id: task_id}
  state: /state
  exit_code: /rc
  log: /log_tail
  states: {running: running, done: done, lost: lost, cancelled: cancelled, timed_out: timed_out}
cancel: {tool: case_cancel, bind: {task_id: task_id}}
results:
  tool: case_results
  bind: {task_id: task_id}
  channel: /channel
  ready: ready
  request_id: /request_id
  task_id: /task_id
  digest: /bundle_sha256
  ownership: /ownership
  own_directory: staging_directory
  cases: /cases
  case: {id: /case_id, result: /result, log: /log, stale: /log_stale, sessions: /sessions}
  words: {PASS: pass, FAIL: fail, ERROR: fail, SKIP: skipped}
  end_marker: "end case: "
downloads: true

topology:
  tool: bed_topology
  bind: {lease_id: lease.id, token: lease.token}
  export: [topology, services]
  devices: /topology/devices
  index: /_device_index
probe:
  tool: probe_show
  bind: {lease_id: lease.id, token: lease.token, command: command, device_index: device_index}
  output: /output
  truncated: /truncated
  rejected: /syntax_error
  management_address: /management_address
# These two fit the simulated devices. Write them for your own.
probes:
  build: {command: show version, pattern: '(?im)^\s*build\s*:\s*(\S+)', expect: "${job.build}"}
  addresses: {command: show ip address, pattern: '([0-9a-fA-F]*[.:][0-9a-fA-F.:]+/\d+)', expect: "${seat.addresses}"}
seats: []

change:
  tool: change_apply
  bind:
    lease_id: lease.id
    token: lease.token
    request_id: request_id
    not_after: not_after
    change: change
    parameters: parameters
    image_sha256: image_digest
    image_name: image_name
  upgrade: install-build
  build_parameter: build
  settled_codes: [0, 1]
changes: []
side_effects:
  - {name: whatever the bundle does to the devices}
premises: {}

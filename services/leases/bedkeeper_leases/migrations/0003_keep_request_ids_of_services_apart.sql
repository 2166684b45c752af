-- A service's request ids were stored under the user that it acted for. They now go under leases.requester. These copy
-- the ones that a service may yet repeat, so that it gets its first answer, and not a second freeze or lease.

-- Dispatch repeats a freeze to learn which one to lift, and a broker after a restart.
INSERT INTO leases.requests (caller, request_id, digest, answer, created_at)
SELECT freezes.actor || ' ' || r.caller, r.request_id, r.digest, r.answer, r.created_at
FROM leases.requests r
JOIN (
    SELECT DISTINCT f.key AS freeze_id, f.value->>'actor' AS actor
    FROM leases.event_keys k, jsonb_each(k.freezes) f WHERE k.freezes IS NOT NULL
) freezes ON freezes.freeze_id = r.answer->>'freeze_id'
WHERE freezes.actor LIKE 'service:%' AND freezes.actor <> r.caller;

-- Users ask the lease service only for locks. Dispatch names its request after the job, and a broker does not.
INSERT INTO leases.requests (caller, request_id, digest, answer, created_at)
SELECT CASE WHEN r.request_id LIKE 'job %' THEN 'service:dispatch ' ELSE 'service:broker ' END || r.caller,
    r.request_id, r.digest, r.answer, r.created_at
FROM leases.requests r JOIN leases.leases l ON l.lease_id::text = r.answer->'lease'->>'lease_id'
WHERE r.digest LIKE 'AcquireLeaseRequest:%' AND r.caller NOT LIKE 'service:%'
    AND l.ended_at IS NULL AND l.keys[1] NOT LIKE 'lock/%';

-- The orchestrator extends and releases under a run's id, which is a UUID of version 5 if the run can be repeated.
INSERT INTO leases.requests (caller, request_id, digest, answer, created_at)
SELECT 'service:orchestrator ' || r.caller, r.request_id, r.digest, r.answer, r.created_at
FROM leases.requests r
WHERE r.digest ~ '^(Extend|Release)LeaseRequest:' AND r.caller NOT LIKE 'service:%'
    AND r.request_id LIKE '________-____-5___-____-____________';

-- A job that waits for a bed keeps its place. It now waits through a run, whose id is the orchestrator's run_id_for.
UPDATE leases.waiters w
SET name = 'orchestrator run ' || job.run_id,
    command = (w.command - '{request_id,digest}'::text[]) || jsonb_build_object('run_id', job.run_id)
FROM (
    SELECT n.ticket, left(encode(sha256(convert_to(
        'service:dispatch for ' || n.caller || ' ' || (n.command->>'request_id'), 'UTF8'
    )), 'hex'), 32)::uuid AS run_id
    FROM leases.waiters n
    WHERE n.name LIKE 'request job %' AND n.offered IS NULL AND NOT EXISTS (
        SELECT FROM leases.alternatives a WHERE a.list_id = n.list_id AND a.groups::text LIKE '%"lock/%'
    )
) job
WHERE w.ticket = job.ticket;

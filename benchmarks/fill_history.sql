-- Replaces a lab's one ended booking, of bed-00000, with copies. long_history.py fills in the sizes.
SELECT pg_advisory_xact_lock(hashtextextended('bedkeeper leases', 0));
SET LOCAL work_mem = '256MB';

CREATE TEMP TABLE real_events AS SELECT e.*, row_number() OVER (ORDER BY e.sequence) AS step FROM leases.events e;
CREATE TEMP TABLE real_runs AS SELECT r.* FROM orchestrator.runs r WHERE r.lease_id IS NOT NULL;
DELETE FROM leases.events;
DELETE FROM leases.event_keys;
DELETE FROM leases.leases;

-- Each ends before the next begins, so that events are in the order of time. None is near the edge of the last week.
CREATE TEMP TABLE copies AS
SELECT n, gen_random_uuid() AS lease_id, gen_random_uuid() AS run_id, 'user' || n % 40 AS holder, bed,
    n / {beds} + 1 AS token, n * (SELECT count(*) FROM real_events) AS base, began, began + gap / 2 AS ended,
    ARRAY(SELECT replace(named, 'bed-00000', bed) FROM real_events e, unnest(e.keys) named WHERE e.step = 1) AS keys
FROM generate_series(0, {total} - 1) n,
    LATERAL (SELECT n - ({total} - {recent}) AS place, 'bed-' || lpad(({total} - 1 - n) % {beds} || '', 5, '0') AS bed) p,
    LATERAL (SELECT CASE WHEN place >= 0 THEN interval '144 hours' / {recent} ELSE interval '17280 hours' / {total} END AS gap) g,
    LATERAL (SELECT now() - CASE WHEN place >= 0 THEN interval '145 hours' ELSE interval '192 hours' END + place * gap AS began) b;

INSERT INTO leases.events (sequence, at, kind, actor, reason, keys, lease_id, lease)
SELECT c.base + e.step, CASE e.kind WHEN 'EVENT_KIND_ENDED' THEN c.ended ELSE c.began END, e.kind, c.holder, e.reason,
    c.keys, c.lease_id,
    e.lease || jsonb_build_object('holder', c.holder, 'expires_at', c.began + interval '30 days') || CASE e.kind
        WHEN 'EVENT_KIND_GRANTED' THEN jsonb_build_object('run_id', c.run_id, 'label', c.bed)
        WHEN 'EVENT_KIND_ENDED' THEN jsonb_build_object('ended_at', c.ended, 'end_actor', c.holder)
        ELSE jsonb_build_object()
    END
FROM copies c, real_events e ORDER BY 1;

INSERT INTO leases.event_keys (key, sequence, token)
SELECT named, c.base + e.step, c.token FROM copies c, real_events e, unnest(c.keys) named ORDER BY 2;

INSERT INTO leases.keys (key, token) SELECT named, max(c.token) FROM copies c, unnest(c.keys) named GROUP BY named
ON CONFLICT (key) DO UPDATE SET token = excluded.token;

ANALYZE leases.events;
INSERT INTO leases.leases SELECT l.* FROM leases.events e, leases.lease_at(e) l WHERE e.kind = 'EVENT_KIND_ENDED';

INSERT INTO orchestrator.runs (run_id, owner, workflow, lease_id, digest, created_at, record)
SELECT gen_random_uuid(), c.holder, r.workflow, c.lease_id, r.digest, c.began, r.record FROM copies c, real_runs r ORDER BY c.n;

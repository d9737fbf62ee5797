-- Version 1 of the tables. `docs/deployment.md` describes them.

-- One row.
create table keelog.metadata (
    schema_version integer not null,
    -- False while a backup is being written into this schema.
    is_complete boolean not null default false,
    -- The row of `server_identity` that the last commit saw.
    system_id bigint not null,
    timeline text not null,
    database_oid oid not null,
    table_oid oid not null,
    -- Added to a session's id to give its generation. A gap changes it, which invalidates every cache.
    -- It starts at random, so that no cache survives a schema that is dropped and created again.
    generation_offset bigint not null default floor(random() * 32768)::bigint << 48,
    has_gap boolean not null default false,
    gap_note text
);

create table keelog.workers (
    id bigint primary key,
    host text not null,
    pid bigint not null,
    heartbeat_at timestamptz not null,
    -- Zero once the worker has closed the log.
    lease_timeout interval not null
);

-- Worker 0 is never alive, and holds the leases that were taken from their workers.
insert into keelog.workers values (0, '', 0, 'epoch', '0');

-- Each worker's last group of commits. Not in `workers`, where a commit would block the heartbeat.
create table keelog.receipts (
    worker_id bigint primary key,
    group_id bigint not null,
    response text
);

-- A row whose `last_seq` is 0 only holds the lease of a session that does not exist yet.
create table keelog.sessions (
    name text collate "C" primary key,
    id bigint generated always as identity,
    last_seq bigint not null default 0,
    last_ts bigint,
    run_count bigint not null default 0,
    is_at_rest boolean not null default true,
    is_deleted boolean not null default false,
    -- A fork's events up to `base_seq` are those of `base_name`.
    base_name text collate "C",
    base_seq bigint,
    has_forks boolean not null default false,
    -- The events that no summary has replaced, as JSON.
    live_seqs text,
    worker_id bigint,
    lease_token bigint,
    -- `last_seq` when a lease was last taken from a worker that may still be running.
    takeover_seq bigint not null default 0
) with (fillfactor = 70);

create index on keelog.sessions (worker_id) where worker_id is not null;
create index on keelog.sessions (id) where not is_at_rest and not is_deleted;

create table keelog.events (
    position bigint generated always as identity (start with 4294971392) unique,
    session_id bigint not null,
    seq bigint not null,
    time timestamptz,
    -- The state of the session after this event, as are `is_at_rest` and `edits`.
    run_count bigint not null,
    is_at_rest boolean not null,
    session text not null,
    run text not null,
    type text not null,
    tool text,
    edits text,
    event text not null,
    primary key (session_id, seq)
);

-- The deleted sessions that still have rows in `events`.
create table keelog.tombstones (session_id bigint primary key);

-- A database that was created from a template has that template's table OIDs.
create view keelog.server_identity as
select system_identifier as system_id,
    left(pg_walfile_name(pg_current_wal_lsn()), 8) as timeline,
    (select oid from pg_database where datname = current_database()) as database_oid,
    'keelog.events'::regclass::oid as table_oid
from pg_control_system();

insert into keelog.metadata (schema_version, system_id, timeline, database_oid, table_oid)
select 1, * from keelog.server_identity;

-- After a restart of the server, each worker has its whole timeout to connect again.
create view keelog.live_workers as
select * from keelog.workers
where greatest(heartbeat_at, pg_postmaster_start_time()) + lease_timeout > clock_timestamp()
    and lease_timeout > '0';

create view keelog.session_states as
select s.*, s.id + (select generation_offset from keelog.metadata) as generation,
    (select pid from keelog.live_workers w where w.id = s.worker_id) as holder_pid
from keelog.sessions s;

-- The `log_gap` event that a gap appends to each unfinished session.
create view keelog.gap_events as
select session_id, e.seq + 1 as seq, e.run_count, false as is_at_rest, session, run, 'log_gap' as type,
    format('{"session":%s,"run":%s,"seq":%s,"type":"log_gap"}', to_json(session), to_json(run), e.seq + 1) as event
from keelog.sessions s join keelog.events e on (e.session_id, e.seq) = (s.id, s.last_seq)
where not s.is_at_rest and not s.is_deleted;

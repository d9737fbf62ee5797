-- Each call of a function is one transaction and one round trip, and leaves no session state.

-- Function bodies name their schema, so they do not follow ALTER SCHEMA ... RENAME.
create function keelog.get_metadata_oid() returns oid language sql as $$
    select to_regclass('keelog.metadata')::oid
$$;

-- Whether the data has moved to another server, timeline, database or table since the last commit.
create function keelog.has_lost_commits(trusts_timeline boolean) returns boolean language plpgsql as $$
begin
    return not exists (
        select from keelog.metadata m join keelog.server_identity i using (system_id, database_oid, table_oid)
        where trusts_timeline or m.timeline = i.timeline);
end $$;

-- Followers may have seen the positions of lost commits, and would skip a new event that had one. The time in
-- microseconds is greater than any of those. It runs as its owner, since a worker has no privilege on the sequence.
create function keelog.skip_lost_positions() returns void language sql
security definer set search_path = pg_catalog, pg_temp as $$
    select setval('keelog.events_position_seq',
        greatest(nextval('keelog.events_position_seq'), (extract(epoch from clock_timestamp()) * 1e6)::bigint))
    where keelog.has_lost_commits(false)
$$;

-- Ends every lease, and appends a `log_gap` to each unfinished session.
create function keelog.mark_gap() returns void language sql as $$
    update keelog.metadata set has_gap = true,
        generation_offset = (((generation_offset >> 48) + 1 + floor(random() * 32766)::bigint) % 32768) << 48;
    insert into keelog.events (session_id, seq, run_count, is_at_rest, session, run, type, event)
    select * from keelog.gap_events order by session;
    update keelog.sessions set last_seq = last_seq + 1, last_ts = null, takeover_seq = last_seq
    where not is_at_rest and not is_deleted;
    update keelog.sessions set worker_id = 0 where worker_id is not null;
$$;

-- Returns the metadata, after marking a gap if commits may have been lost.
create function keelog.check_identity(trusts_timeline boolean) returns keelog.metadata language plpgsql as $$
declare
    log keelog.metadata;
begin
    select m.* into log from keelog.metadata m
        join keelog.server_identity using (system_id, timeline, database_oid, table_oid);
    if not found then
        perform from keelog.metadata for update;
        if keelog.has_lost_commits(trusts_timeline) then
            perform keelog.skip_lost_positions();
            perform keelog.mark_gap();
        end if;
        update keelog.metadata set (system_id, timeline, database_oid, table_oid) = (select * from keelog.server_identity)
        returning * into strict log;
    end if;
    return log;
end $$;

-- Renews all the leases of a worker, and returns whether the log has a gap.
create function keelog.send_heartbeat(worker bigint, host text, pid bigint, seconds float8, trusts_timeline boolean)
returns boolean language plpgsql as $$
begin
    -- A heartbeat must not wait for a standby. One that is lost is sent again.
    perform set_config('synchronous_commit', 'local', true);
    insert into keelog.workers values (worker, host, pid, clock_timestamp(), make_interval(secs => seconds))
    on conflict (id) do update set heartbeat_at = excluded.heartbeat_at;
    return (keelog.check_identity(trusts_timeline)).has_gap;
end $$;

-- Closes `worker`. Then removes the workers that are closed, or silent for a day, and that hold no unfinished session.
create function keelog.remove_workers(worker bigint) returns void language plpgsql as $$
declare
    dead_ids bigint[];
    names text[];
begin
    perform set_config('synchronous_commit', 'local', true);
    update keelog.workers set lease_timeout = '0' where id = worker;
    dead_ids := array(
        select id from keelog.workers
        where lease_timeout = '0' or heartbeat_at + lease_timeout < now() - interval '1 day' for update skip locked);
    names := array(select name from keelog.sessions where worker_id = any(dead_ids) and is_at_rest for update skip locked);
    delete from keelog.sessions where name = any(names) and last_seq = 0;
    update keelog.sessions set worker_id = null, lease_token = null where name = any(names);
    with removed as (
        delete from keelog.workers w
        where id = any(dead_ids) and id <> 0 and not exists (select from keelog.sessions where worker_id = w.id)
        returning id)
    delete from keelog.receipts where worker_id in (select id from removed);
end $$;

-- One session's part in a commit: `Write` in group.rs.
create type keelog.session_write as (
    commit_index integer, name text collate "C",
    lease_token bigint, requires_free boolean, generation bigint, expected_seq bigint, starts_attempt boolean,
    is_deletion boolean, last_seq bigint, last_ts bigint, run_count bigint, is_at_rest boolean,
    base_name text, base_seq bigint, live_seqs text);

-- Applies a worker's commits, then its releases, then its acquisitions: `Request` in group.rs. A session is in
-- at most one commit. Returns a `Response`, or null if there is nothing to report.
create function keelog.commit_group(
    worker bigint, this_group_id bigint, trusts_timeline boolean, request jsonb, names text[],
    write_numbers integer[], seqs bigint[], times bigint[], run_counts bigint[], rest_flags boolean[],
    session_names text[], runs text[], types text[], tools text[], edit_texts text[], event_texts text[]
) returns text language plpgsql
-- The plans are cached, and must stay lookups by name however small the tables were at first. So no statement
-- joins `sessions`, and `coalesce` hides `worker_id` from its index.
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off set lock_timeout = '5s'
as $$
declare
    log keelog.metadata := keelog.check_identity(trusts_timeline);
    writes keelog.session_write[];
    session_ids bigint[];
    refused_indexes integer[];
    refusals jsonb;
    grants jsonb;
    item record;
    only_write keelog.session_write;
    stored_response text;
begin
    if current_setting('synchronous_commit') not in ('on', 'remote_apply') then
        perform set_config('synchronous_commit', 'on', true);
    end if;

    -- A group that is sent again waits here for its first attempt, and is applied once. The second update makes
    -- the answer wait until that attempt is durable and replicated.
    update keelog.receipts set group_id = this_group_id, response = null
    where worker_id = worker and group_id < this_group_id;
    if not found then
        update keelog.receipts set group_id = group_id where worker_id = worker returning response into stored_response;
        if found then
            return stored_response;
        end if;
        insert into keelog.receipts values (worker, this_group_id);
    end if;

    -- Fast path for a group that only appends to one session under its lease. A refusal takes the general path.
    if request - 'writes' = '{}' and cardinality(names) = 1 and not log.has_gap then
        only_write := jsonb_populate_record(only_write, request #> '{writes,0}');
        with updated as (
            update keelog.sessions set last_seq = only_write.last_seq, last_ts = only_write.last_ts,
                run_count = only_write.run_count, is_at_rest = only_write.is_at_rest,
                live_seqs = coalesce(only_write.live_seqs, live_seqs)
            where name = only_write.name and coalesce(worker_id, 0) = worker and lease_token = only_write.lease_token
                and last_seq = only_write.expected_seq and id + log.generation_offset = only_write.generation
                and not is_deleted and only_write.last_seq is not null
            returning id)
        insert into keelog.events (session_id, seq, time, run_count, is_at_rest, session, run, type, tool, edits, event)
        select id, unnest(seqs), to_timestamp(unnest(times) / 1000.0::float8), unnest(run_counts), unnest(rest_flags),
            unnest(session_names), unnest(runs), unnest(types), unnest(tools), unnest(edit_texts), unnest(event_texts)
        from updated;
        if found then
            return null;
        end if;
    end if;

    -- Creates or locks each row. `names` is sorted, so two groups cannot deadlock.
    if cardinality(names) > 1 or request ? 'claims' then
        insert into keelog.sessions (name) select unnest(names) on conflict (name) do update set id = default where false;
    end if;

    if request ? 'claims' then
        for item in select jsonb_array_elements_text(request -> 'claims') as name loop
            update keelog.sessions s set worker_id = 0, lease_token = pg_current_xact_id()::text::bigint,
                takeover_seq = case when exists (select from keelog.workers where id = s.worker_id and lease_timeout = '0')
                    then takeover_seq else last_seq end
            where name = item.name and coalesce(worker_id, worker) <> worker
                and (select id from keelog.live_workers where id = s.worker_id) is null;
        end loop;
    end if;

    -- Ids give the order of the sessions, and a fork's must be greater than its parent's.
    if request ? 'creations' then
        for item in select jsonb_array_elements_text(request -> 'creations') as name loop
            update keelog.sessions set id = default where name = item.name and last_seq = 0 and coalesce(worker_id, 0) = 0;
        end loop;
    end if;

    if request ? 'writes' then
        select array_agg(w), array_agg(s.id), array_agg(w.commit_index) filter (where reason is not null),
            jsonb_agg(jsonb_build_object('commit_index', w.commit_index, 'name', w.name, 'reason', reason,
                'holder_pid', (select pid from keelog.workers where id = s.worker_id and id <> worker)))
                filter (where reason is not null)
        into writes, session_ids, refused_indexes, refusals
        from jsonb_populate_recordset(null::keelog.session_write, request -> 'writes') w
            left join lateral (select * from keelog.sessions where name = w.name for update) s on true,
            lateral (select case
                when w.lease_token is not null and (worker_id, s.lease_token) is distinct from (worker, w.lease_token)
                    then 'lease_lost'
                when w.requires_free and worker_id <> 0 then 'held'
                when is_deleted or s.last_seq <> w.expected_seq or id + log.generation_offset <> w.generation
                    then 'conflict'
                when w.starts_attempt and log.has_gap then 'gap'
            end as reason) checked;

        if refusals is not null then
            session_ids := array(
                select case when w.commit_index = any(refused_indexes) then 0 else session_ids[w.ordinality] end
                from unnest(writes) with ordinality w);
            writes := array(select w from unnest(writes) w where w.commit_index <> all(refused_indexes));
        end if;

        -- Each row exists, so this is an update with no join.
        insert into keelog.sessions as s (id, name, last_seq, last_ts, run_count, is_at_rest, base_name, base_seq, live_seqs)
        overriding system value
        select 0, name, last_seq, last_ts, run_count, is_at_rest, base_name, base_seq, live_seqs
        from unnest(writes) where last_seq is not null
        on conflict (name) do update set last_seq = excluded.last_seq, last_ts = excluded.last_ts,
            run_count = excluded.run_count, is_at_rest = excluded.is_at_rest,
            base_name = coalesce(excluded.base_name, s.base_name), base_seq = coalesce(excluded.base_seq, s.base_seq),
            live_seqs = coalesce(excluded.live_seqs, s.live_seqs);

        insert into keelog.events (session_id, seq, time, run_count, is_at_rest, session, run, type, tool, edits, event)
        select * from (
            select session_ids[unnest(write_numbers)] as id, unnest(seqs), to_timestamp(unnest(times) / 1000.0::float8),
                unnest(run_counts), unnest(rest_flags), unnest(session_names), unnest(runs), unnest(types),
                unnest(tools), unnest(edit_texts), unnest(event_texts)) e
        where id <> 0;
    end if;

    if request ? 'has_edits' then
        for item in select * from unnest(writes) loop
            update keelog.sessions set has_forks = true where name = item.base_name and not has_forks;
            with deleted as (
                update keelog.sessions set is_deleted = true, worker_id = null, lease_token = null
                where name = item.name and item.is_deletion returning id)
            insert into keelog.tombstones select id from deleted;
        end loop;
    end if;

    if request ? 'gap_note' and refusals is null then
        update keelog.metadata set has_gap = false, gap_note = request ->> 'gap_note' returning * into log;
    end if;

    if request ? 'releases' then
        for item in select * from jsonb_to_recordset(request -> 'releases') r(name text, token bigint, is_abandoned boolean) loop
            update keelog.sessions set worker_id = case when item.is_abandoned then 0 end,
                lease_token = case when item.is_abandoned then pg_current_xact_id()::text::bigint end,
                takeover_seq = case when item.is_abandoned then last_seq else takeover_seq end
            where name = item.name and coalesce(worker_id, 0) = worker and lease_token = item.token;
        end loop;
    end if;

    if request ? 'acquisitions' then
        for item in select * from jsonb_to_recordset(request -> 'acquisitions') a(name text, token bigint) loop
            update keelog.sessions set worker_id = worker, lease_token = item.token
            where name = item.name and coalesce(worker_id, 0) in (0, worker);
        end loop;
        select jsonb_object_agg(a.name, (
            select jsonb_build_object(
                'generation', s.id + log.generation_offset, 'last_seq', last_seq, 'is_deleted', is_deleted,
                'takeover_seq', takeover_seq, 'is_granted', s.worker_id = worker,
                'holder_pid', (select pid from keelog.workers where id = s.worker_id and id <> worker))
            from keelog.sessions s where s.name = a.name))
        into grants from jsonb_to_recordset(request -> 'acquisitions') a(name text);
    end if;

    if refusals is not null or request ?| array['claims', 'releases'] then
        delete from keelog.sessions
        where name = any(names) and coalesce(worker_id, 0) = 0 and (last_seq = 0 or is_deleted and not has_forks);
    end if;

    if refusals is not null or grants is not null then
        stored_response := jsonb_strip_nulls(jsonb_build_object('has_gap', log.has_gap, 'refusals', refusals, 'grants', grants));
        update keelog.receipts set response = stored_response where worker_id = worker;
    end if;
    return stored_response;
end $$;

-- A function, because it caches its plan.
create function keelog.find_session(session_name text) returns setof keelog.session_states language plpgsql
set enable_seqscan = off set jit = off as $$
begin
    return query select * from keelog.session_states where name = session_name;
end $$;

-- Returns a position before which no event can appear any more. A transaction locks `events` before it takes a
-- position, so this waits for the commits that are in progress, and for no other transaction.
create function keelog.get_stable_end(known_end bigint) returns bigint language plpgsql
set enable_seqscan = off set jit = off as $$
declare
    visible_end bigint := (select position + 1 from keelog.events order by position desc limit 1);
    writers text[];
begin
    while visible_end > known_end loop
        writers := array(
            select virtualtransaction from pg_locks
            where relation = 'keelog.events'::regclass and mode = 'RowExclusiveLock'
                and database = (select oid from pg_database where datname = current_database())
                and (writers is null or virtualtransaction = any(writers)));
        exit when writers = '{}';
        perform pg_sleep(0.001);
    end loop;
    return greatest(visible_end, known_end);
end $$;

-- Returns each deleted session, with the last `seq` that a surviving fork inherits from it, or 0.
create function keelog.list_garbage() returns table (session_id bigint, name text, kept_seq bigint) language sql as $$
    with recursive inherited(name, seq) as (
        select base_name, base_seq from keelog.sessions where base_name is not null and not is_deleted
        union
        select base_name, base_seq from inherited join keelog.sessions using (name) where is_deleted)
    select session_id, s.name, coalesce(max(seq), 0)
    from keelog.tombstones left join keelog.sessions s on s.id = session_id left join inherited using (name)
    group by 1, 2 order by 1
$$;

-- Deletes at most 10,000 events of those sessions. Returns their bytes, or null once none is left.
create function keelog.remove_garbage(ids bigint[], names text[], kept_seqs bigint[]) returns bigint language plpgsql as $$
declare
    removed_bytes bigint;
begin
    perform set_config('synchronous_commit', 'on', true);
    with removed as (
        delete from keelog.events where position = any(array(
            select position from unnest(ids, kept_seqs) g(id, kept_seq)
            join keelog.events on session_id = id and seq > kept_seq limit 10000))
        returning octet_length(event) as bytes)
    select sum(bytes) into removed_bytes from removed;
    if removed_bytes is null then
        delete from keelog.sessions s using unnest(ids, names, kept_seqs) g(id, name, kept_seq)
        where (s.name, s.id, kept_seq) = (g.name, g.id, 0);
        delete from keelog.tombstones using unnest(ids, kept_seqs) g(id, kept_seq) where (session_id, kept_seq) = (id, 0);
    end if;
    return removed_bytes;
end $$;

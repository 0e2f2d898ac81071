-- An entry from a read-only worker that is not known to have held its life does not count.
-- This is then the counter under which the proof would come; see package activity.
ALTER TABLE _activity_entries ADD COLUMN unproven INTEGER;

DROP TRIGGER _log_guard;
CREATE TRIGGER _log_guard BEFORE INSERT ON _log BEGIN
  SELECT CASE
    WHEN read_only THEN RAISE(ABORT, 'read_only: only a writer takes writes to its file; on a confined worker, use `sandmesh sql`')
    WHEN NOT ready THEN RAISE(ABORT, 'not_ready: this node has not finished its first sync')
  END FROM _meta;
END;

-- Activity spreads outside the numbered writes; see package activity.

CREATE TABLE _activity_pages (
  id      INTEGER PRIMARY KEY, -- a hash of origin and number, the same on every node
  origin  BLOB NOT NULL,
  number  INTEGER NOT NULL,
  counter INTEGER NOT NULL,
  version INTEGER NOT NULL,    -- 0 until one of this node's own is first signed
  due     INTEGER              -- when an own page changed unsigned; 0 if that is urgent
);
CREATE INDEX _activity_pages_due ON _activity_pages (due) WHERE due IS NOT NULL;
CREATE INDEX _activity_pages_by_origin ON _activity_pages (origin, counter, number);

-- Kept apart so that a digest reads few blocks.
CREATE TABLE _activity_bodies (
  page   INTEGER PRIMARY KEY,
  signed BLOB NOT NULL
);

CREATE TABLE _activity_authors (
  origin BLOB PRIMARY KEY,
  name   TEXT NOT NULL,
  roles  INTEGER NOT NULL,
  cert   BLOB NOT NULL
);

-- What the pages say. Two pages may carry one counter, if its node restarted.
CREATE TABLE _activity_entries (
  sandbox     TEXT NOT NULL,
  life        BLOB NOT NULL,
  page        INTEGER NOT NULL,
  counter     INTEGER NOT NULL,
  living      INTEGER NOT NULL, -- the life is the sandbox's present one
  bytes_in    INTEGER NOT NULL,
  bytes_out   INTEGER NOT NULL,
  last_active INTEGER NOT NULL,
  changed     INTEGER NOT NULL,
  idle        BLOB,
  wake        BLOB,
  PRIMARY KEY (sandbox, life, page)
) WITHOUT ROWID;
CREATE INDEX _activity_entries_by_page ON _activity_entries (page);

-- The newest idle and wake of each sandbox that this node has told of.
CREATE TABLE _activity_marks (
  sandbox TEXT NOT NULL,
  event   TEXT NOT NULL,
  mark    BLOB NOT NULL,
  since   INTEGER,          -- NULL once it no longer holds
  handled INTEGER NOT NULL, -- worker.hook has run for it
  PRIMARY KEY (sandbox, event)
) WITHOUT ROWID;

-- Lives that have ended, or whose entries came before their row.
CREATE TABLE _activity_reviews (
  sandbox TEXT NOT NULL,
  life    BLOB NOT NULL,
  due     INTEGER NOT NULL,
  told    INTEGER, -- the sum of the totals in the last usage event
  PRIMARY KEY (sandbox, life)
) WITHOUT ROWID;
CREATE INDEX _activity_reviews_due ON _activity_reviews (due);

CREATE VIEW activity (sandbox, bytes_in, bytes_out, last_active, idle_since, wake_since) AS
SELECT id,
  (SELECT CAST(total(n) AS INTEGER) FROM (SELECT max(bytes_in) AS n FROM _activity_entries WHERE sandbox = id AND living GROUP BY counter)),
  (SELECT CAST(total(n) AS INTEGER) FROM (SELECT max(bytes_out) AS n FROM _activity_entries WHERE sandbox = id AND living GROUP BY counter)),
  (SELECT nullif(max(last_active), 0) FROM _activity_entries WHERE sandbox = id AND living),
  (SELECT since FROM _activity_marks WHERE sandbox = id AND event = 'idle'),
  (SELECT since FROM _activity_marks WHERE sandbox = id AND event = 'wake')
FROM sandboxes;

-- The node's own tables. Users neither read nor write them.

CREATE TABLE _meta ( -- one row
  oldest       INTEGER NOT NULL, -- the oldest schema version whose builds may use this file
  mesh         TEXT NOT NULL,
  feed         TEXT NOT NULL,    -- names this file's change feed
  ready        INTEGER NOT NULL,
  read_only    INTEGER NOT NULL,
  clock        INTEGER NOT NULL,
  first_domain TEXT,
  url_port     TEXT NOT NULL     -- such as ':8443'; empty for 443
);

-- The last replicated value of every row of every table.
CREATE TABLE _rows (
  tbl   INTEGER NOT NULL, -- a catalog.Table: 1 sandboxes, 2 domains, 3 hosts, 4 links, 5 nodes, 6 records
  key   TEXT NOT NULL,
  state INTEGER NOT NULL, -- 0 served, 1 a tombstone, 2 kept but not served
  owner TEXT,             -- a sandbox's worker and target, a link's sandbox, a node's name
  tag   TEXT,             -- a sandbox's app, a link's expiry
  login TEXT,             -- the token hash of a sandbox with an SSH port
  data  BLOB NOT NULL,
  PRIMARY KEY (tbl, key)
) WITHOUT ROWID;
CREATE INDEX _rows_by_owner ON _rows (tbl, owner) WHERE owner IS NOT NULL;
CREATE INDEX _rows_by_tag ON _rows (tbl, tag) WHERE tag IS NOT NULL;
CREATE INDEX _rows_by_login ON _rows (tbl, login) WHERE login IS NOT NULL;
CREATE INDEX _rows_unserved ON _rows (state) WHERE state = 2;

-- The current writes that some member may lack: those above the floor.
CREATE TABLE _writes (
  origin    BLOB NOT NULL,
  number    INTEGER NOT NULL,
  tbl       INTEGER NOT NULL,
  key       TEXT NOT NULL,
  tombstone INTEGER NOT NULL,
  PRIMARY KEY (origin, number)
) WITHOUT ROWID;

-- The version vector and the floor.
CREATE TABLE _origins (
  origin BLOB PRIMARY KEY,
  seen   BLOB NOT NULL,
  floor  BLOB NOT NULL
) WITHOUT ROWID;

CREATE TABLE _feed (
  cursor  INTEGER PRIMARY KEY,
  tbl     INTEGER NOT NULL,
  key     TEXT NOT NULL,
  deleted INTEGER NOT NULL,
  event   TEXT,
  payload TEXT
);

-- What SQL has written and the node has not yet drained. It has no unique
-- index, because a statement's OR IGNORE or OR REPLACE also rules its triggers.
CREATE TABLE _log (
  tbl     INTEGER NOT NULL,
  key     TEXT NOT NULL,
  deleted INTEGER NOT NULL
);
CREATE TRIGGER _log_guard BEFORE INSERT ON _log BEGIN
  SELECT CASE
    WHEN read_only THEN RAISE(ABORT, 'read_only: this node may not write routes; write through a writer')
    WHEN NOT ready THEN RAISE(ABORT, 'not_ready: this node has not finished its first sync')
  END FROM _meta;
END;

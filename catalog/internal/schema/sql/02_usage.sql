-- This node's own record of each life, for billing; see usage.go. It is not replicated.
CREATE TABLE _usage (
  sandbox   TEXT NOT NULL,
  life      TEXT NOT NULL,
  project   TEXT NOT NULL,
  labels    TEXT NOT NULL DEFAULT '{}',
  started   INTEGER NOT NULL,
  ended     INTEGER,                    -- until then, labels and bytes are the live row's
  bytes_in  INTEGER NOT NULL DEFAULT 0,
  bytes_out INTEGER NOT NULL DEFAULT 0,
  egress_in  INTEGER NOT NULL DEFAULT 0,
  egress_out INTEGER NOT NULL DEFAULT 0,
  PRIMARY KEY (sandbox, life)
) WITHOUT ROWID;
CREATE INDEX _usage_by_project ON _usage (project, sandbox, life) WHERE project <> 'default';
CREATE INDEX _usage_by_end ON _usage (ended) WHERE ended IS NOT NULL;

CREATE VIEW usage (sandbox, life, project, labels, started, ended, bytes_in, bytes_out, egress_in, egress_out) AS
SELECT sandbox, life, project,
  iif(ended IS NULL, coalesce((SELECT s.labels FROM sandboxes s WHERE s.id = u.sandbox), labels), labels), started, ended,
  iif(ended IS NULL, coalesce((SELECT a.bytes_in FROM activity a WHERE a.sandbox = u.sandbox), 0), bytes_in),
  iif(ended IS NULL, coalesce((SELECT a.bytes_out FROM activity a WHERE a.sandbox = u.sandbox), 0), bytes_out),
  iif(ended IS NULL, coalesce((SELECT a.egress_in FROM activity a WHERE a.sandbox = u.sandbox), 0), egress_in),
  iif(ended IS NULL, coalesce((SELECT a.egress_out FROM activity a WHERE a.sandbox = u.sandbox), 0), egress_out)
FROM _usage u;

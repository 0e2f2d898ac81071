-- What a sandbox sends and gets on connections that it opens itself.
ALTER TABLE _activity_entries ADD COLUMN egress_in INTEGER NOT NULL DEFAULT 0;
ALTER TABLE _activity_entries ADD COLUMN egress_out INTEGER NOT NULL DEFAULT 0;

DROP VIEW activity;
CREATE VIEW activity (sandbox, bytes_in, bytes_out, last_active, idle_since, wake_since, egress_in, egress_out) AS
SELECT id,
  (SELECT CAST(total(n) AS INTEGER) FROM (SELECT max(bytes_in) AS n FROM _activity_entries WHERE sandbox = id AND living GROUP BY counter)),
  (SELECT CAST(total(n) AS INTEGER) FROM (SELECT max(bytes_out) AS n FROM _activity_entries WHERE sandbox = id AND living GROUP BY counter)),
  (SELECT nullif(max(last_active), 0) FROM _activity_entries WHERE sandbox = id AND living),
  (SELECT since FROM _activity_marks WHERE sandbox = id AND event = 'idle'),
  (SELECT since FROM _activity_marks WHERE sandbox = id AND event = 'wake'),
  (SELECT CAST(total(n) AS INTEGER) FROM (SELECT max(egress_in) AS n FROM _activity_entries WHERE sandbox = id AND living GROUP BY counter)),
  (SELECT CAST(total(n) AS INTEGER) FROM (SELECT max(egress_out) AS n FROM _activity_entries WHERE sandbox = id AND living GROUP BY counter))
FROM sandboxes;

-- A link may have port 0, for all ports. SQLite cannot change a CHECK, so the table is made anew, with its index and triggers.

CREATE TABLE _links_before AS SELECT * FROM links;
DROP TABLE links;
CREATE TABLE links (
  token_sha256 TEXT PRIMARY KEY CONSTRAINT "token_sha256: must be 64 lower-case hex digits"
    CHECK (length(token_sha256) = 64 AND token_sha256 NOT GLOB '*[^0-9a-f]*'),
  sandbox TEXT NOT NULL CONSTRAINT "sandbox: must be 1 to 57 of a-z, 0-9 and inner hyphens"
    CHECK (length(sandbox) BETWEEN 1 AND 57 AND sandbox NOT GLOB '*[^a-z0-9-]*' AND sandbox = trim(sandbox, '-')),
  port INTEGER NOT NULL CONSTRAINT "port: must be from 1 to 65535, or 0 for all" CHECK (port BETWEEN 0 AND 65535),
  expires INTEGER NOT NULL CONSTRAINT "expires: must be a time in Unix milliseconds" CHECK (expires BETWEEN 1 AND 253402300799999)
) STRICT, WITHOUT ROWID;
INSERT OR IGNORE INTO links SELECT * FROM _links_before;
DROP TABLE _links_before;
CREATE INDEX _links_by_sandbox ON links (sandbox);

CREATE TRIGGER _links_insert AFTER INSERT ON links BEGIN
  SELECT RAISE(ABORT, 'sandbox: no such sandbox') WHERE new.sandbox NOT IN (SELECT id FROM sandboxes);
  INSERT INTO _log VALUES (4, new.token_sha256, 0);
END;
CREATE TRIGGER _links_update AFTER UPDATE ON links BEGIN
  SELECT RAISE(ABORT, 'sandbox: no such sandbox') WHERE new.sandbox NOT IN (SELECT id FROM sandboxes);
  INSERT INTO _log SELECT 4, old.token_sha256, 1 WHERE old.token_sha256 <> new.token_sha256;
  INSERT INTO _log VALUES (4, new.token_sha256, 0);
END;
CREATE TRIGGER _links_delete AFTER DELETE ON links BEGIN
  INSERT INTO _log VALUES (4, old.token_sha256, 1);
END;

-- The dialect agent-sandbox. SQLite cannot change a CHECK, so the table is made anew, with its triggers.

CREATE TABLE _domains_before AS SELECT * FROM domains;
DROP TABLE domains;
CREATE TABLE domains (
  name TEXT PRIMARY KEY CONSTRAINT "name: must be a DNS name in lower case, with no port and no final dot"
    CHECK (length(name) <= 253 AND name NOT GLOB '*[^a-z0-9.-]*' AND '.' || name || '.' NOT GLOB '*.[.-]*' AND name || '.' NOT GLOB '*-.*'),
  dialect TEXT NOT NULL DEFAULT 'native' CONSTRAINT "dialect: must be native, e2b, daytona, tensorlake, fly or agent-sandbox"
    CHECK (dialect IN ('native', 'e2b', 'daytona', 'tensorlake', 'fly', 'agent-sandbox')),
  origins TEXT NOT NULL DEFAULT '[]' CONSTRAINT "origins: must be a JSON array of at most 16 KiB"
    CHECK (length(CAST(origins AS BLOB)) <= 16384 AND iif(json_valid(origins), json_type(origins) = 'array', 0)),
  project TEXT DEFAULT ''
) STRICT, WITHOUT ROWID;
INSERT INTO domains SELECT name, dialect, origins, project FROM _domains_before;
DROP TABLE _domains_before;

CREATE TRIGGER _domains_insert AFTER INSERT ON domains BEGIN
  SELECT RAISE(ABORT, 'origins: must hold sites such as https://app.example.com, with no path or wildcard')
  FROM json_each(new.origins) WHERE type <> 'text' OR atom NOT GLOB '[a-z]*://?*' OR atom GLOB '*://*[/*?#@ ]*';
  INSERT INTO _log VALUES (2, new.name, 0);
END;
CREATE TRIGGER _domains_update AFTER UPDATE ON domains BEGIN
  SELECT RAISE(ABORT, 'origins: must hold sites such as https://app.example.com, with no path or wildcard')
  FROM json_each(new.origins) WHERE type <> 'text' OR atom NOT GLOB '[a-z]*://?*' OR atom GLOB '*://*[/*?#@ ]*';
  INSERT INTO _log SELECT 2, old.name, 1 WHERE old.name <> new.name;
  INSERT INTO _log VALUES (2, new.name, 0);
END;
CREATE TRIGGER _domains_delete AFTER DELETE ON domains BEGIN
  INSERT INTO _log VALUES (2, old.name, 1);
END;
CREATE TRIGGER _domains_delete_in_use BEFORE DELETE ON domains BEGIN
  SELECT RAISE(ABORT, 'conflict: name: sandboxes are served under this domain; move or delete them first, or use the API''s ?force=true')
  FROM sandboxes WHERE coalesce(domain, (SELECT first_domain FROM _meta)) = old.name LIMIT 1;
END;
CREATE TRIGGER _domains_rename_in_use BEFORE UPDATE OF name ON domains WHEN new.name <> old.name BEGIN
  SELECT RAISE(ABORT, 'conflict: name: sandboxes are served under this domain; move or delete them first, or use the API''s ?force=true')
  FROM sandboxes WHERE coalesce(domain, (SELECT first_domain FROM _meta)) = old.name LIMIT 1;
END;

-- Projects. The node checks the rules that span rows when it drains a write.

CREATE TABLE projects (
  name TEXT PRIMARY KEY CONSTRAINT "name: must be 1 to 57 of a-z, 0-9 and inner hyphens"
    CHECK (length(name) BETWEEN 1 AND 57 AND name NOT GLOB '*[^a-z0-9-]*' AND name = trim(name, '-')),
  prefix TEXT CONSTRAINT "prefix: must be the start of an id"
    CHECK (length(prefix) BETWEEN 1 AND 56 AND prefix NOT GLOB '*[^a-z0-9-]*' AND prefix NOT GLOB '-*'),
  workers TEXT NOT NULL DEFAULT '[]' CONSTRAINT "workers: must be a JSON array of at most 16 KiB"
    CHECK (length(CAST(workers AS BLOB)) <= 16384 AND iif(json_valid(workers), json_type(workers) = 'array', 0)),
  hosts TEXT NOT NULL DEFAULT '[]' CONSTRAINT "hosts: must be a JSON array of at most 16 KiB"
    CHECK (length(CAST(hosts AS BLOB)) <= 16384 AND iif(json_valid(hosts), json_type(hosts) = 'array', 0)),
  max_sandboxes INTEGER NOT NULL DEFAULT 0 CONSTRAINT "max_sandboxes: must be from 0 to 1000000000" CHECK (max_sandboxes BETWEEN 0 AND 1000000000),
  allow_public INTEGER NOT NULL DEFAULT 1 CONSTRAINT "allow_public: must be 0 or 1" CHECK (allow_public IN (0, 1)),
  jwt_keys TEXT CONSTRAINT "jwt_keys: must be a JSON object of at most 16 KiB"
    CHECK (length(CAST(jwt_keys AS BLOB)) <= 16384 AND (jwt_keys IS NULL OR iif(json_valid(jwt_keys), json_type(jwt_keys) = 'object', 0))),
  login_url TEXT
) STRICT, WITHOUT ROWID;

CREATE TRIGGER _projects_insert AFTER INSERT ON projects BEGIN
  INSERT INTO _log VALUES (10, new.name, 0);
END;
CREATE TRIGGER _projects_update AFTER UPDATE ON projects BEGIN
  INSERT INTO _log SELECT 10, old.name, 1 WHERE old.name <> new.name;
  INSERT INTO _log VALUES (10, new.name, 0);
END;
CREATE TRIGGER _projects_delete AFTER DELETE ON projects BEGIN
  INSERT INTO _log VALUES (10, old.name, 1);
END;

-- The names, workers and hosts that each project has to itself; see stems.go.
CREATE TABLE _stems (
  kind    TEXT NOT NULL,
  stem    TEXT NOT NULL,
  project TEXT NOT NULL,
  PRIMARY KEY (kind, stem, project)
) WITHOUT ROWID;

-- The default of each of these columns means "as it was", so a REPLACE that does not know the column keeps its value.
ALTER TABLE sandboxes ADD COLUMN project TEXT;
ALTER TABLE sandboxes ADD COLUMN allow_from TEXT CONSTRAINT "allow_from: must be a JSON array of at most 16 KiB"
  CHECK (length(CAST(allow_from AS BLOB)) <= 16384 AND (allow_from IS NULL OR iif(json_valid(allow_from), json_type(allow_from) = 'array', 0)));
ALTER TABLE sandboxes ADD COLUMN rate_limit INTEGER CONSTRAINT "rate_limit: must be from 0 to 1000000" CHECK (rate_limit BETWEEN 0 AND 1000000);
ALTER TABLE hosts ADD COLUMN project TEXT;
ALTER TABLE domains ADD COLUMN project TEXT DEFAULT '';
UPDATE sandboxes SET project = 'default', allow_from = '[]', rate_limit = 0;
UPDATE hosts SET project = 'default';
UPDATE domains SET project = NULL;

CREATE TRIGGER _sandboxes_update_limits BEFORE UPDATE OF allow_from, rate_limit ON sandboxes BEGIN
  SELECT RAISE(ABORT, 'allow_from: cannot be NULL; an empty array admits all') WHERE new.allow_from IS NULL AND old.allow_from IS NOT NULL;
  SELECT RAISE(ABORT, 'rate_limit: cannot be NULL; 0 is no limit') WHERE new.rate_limit IS NULL AND old.rate_limit IS NOT NULL;
END;

ALTER TABLE links ADD COLUMN label TEXT CONSTRAINT "label: must be one line of at most 256 bytes" CHECK (length(CAST(label AS BLOB)) <= 256);

CREATE INDEX _sandboxes_by_project ON sandboxes (project, id) WHERE project <> 'default';
CREATE INDEX _sandboxes_by_app_project ON sandboxes (app, project) WHERE app IS NOT NULL;
CREATE INDEX _hosts_by_project ON hosts (project, name) WHERE project <> 'default';

-- What keeps one tenant's names, hosts and targets from another's.

ALTER TABLE hosts ADD COLUMN domain TEXT CONSTRAINT "domain: must be a DNS name in lower case, with no port and no final dot"
  CHECK (length(domain) <= 253 AND domain NOT GLOB '*[^a-z0-9.-]*' AND '.' || domain || '.' NOT GLOB '*.[.-]*' AND domain || '.' NOT GLOB '*-.*');

-- Claims on one target that were made without knowledge of each other. Each pair is here both ways round.
CREATE TABLE _contests (
  sandbox TEXT NOT NULL,
  rival   TEXT NOT NULL,
  port    INTEGER NOT NULL, -- a target port; 0 is the whole address
  PRIMARY KEY (sandbox, rival, port)
) WITHOUT ROWID;

CREATE TRIGGER _sandboxes_insert_names BEFORE INSERT ON sandboxes
WHEN NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = new.id AND app IS new.app) BEGIN
  SELECT RAISE(ABORT, 'conflict: id: is the name of an app, whose URLs it would take; choose another, or make this a replica of that app')
  WHERE new.app IS NOT new.id AND EXISTS (SELECT 1 FROM sandboxes WHERE app = new.id AND id <> new.id);
  SELECT RAISE(ABORT, 'conflict: app: is the id of a sandbox that is not in the app, whose URLs it would take; choose another')
  WHERE new.app <> new.id AND EXISTS (SELECT 1 FROM sandboxes WHERE id = new.app AND app IS NOT new.app);
END;
CREATE TRIGGER _sandboxes_update_names BEFORE UPDATE OF id, app ON sandboxes WHEN new.id <> old.id OR new.app IS NOT old.app BEGIN
  SELECT RAISE(ABORT, 'conflict: id: is the name of an app, whose URLs it would take; choose another, or make this a replica of that app')
  WHERE new.app IS NOT new.id AND EXISTS (SELECT 1 FROM sandboxes WHERE app = new.id AND id <> new.id AND id <> old.id);
  SELECT RAISE(ABORT, 'conflict: app: is the id of a sandbox that is not in the app, whose URLs it would take; choose another')
  WHERE new.app <> new.id AND EXISTS (SELECT 1 FROM sandboxes WHERE id = new.app AND app IS NOT new.app AND id <> old.id);
END;

-- Of a repeated key, SQLite reads the first value and Go the last. And older versions of SQLite take deeper nesting than newer ones read.
CREATE TRIGGER _sandboxes_insert_keys AFTER INSERT ON sandboxes
WHEN new.ports GLOB '*:*' OR new.labels GLOB '*:*,*:*' OR length(new.labels) > 2000 BEGIN
  SELECT RAISE(ABORT, 'ports: has a key twice') FROM json_tree(iif(new.ports GLOB '*:*,*:*' AND json_valid(new.ports), new.ports, '0'))
  WHERE typeof(key) = 'text' GROUP BY parent, key HAVING count(*) > 1;
  SELECT RAISE(ABORT, 'labels: has a key twice') FROM json_tree(iif(new.labels GLOB '*:*,*:*' AND json_valid(new.labels), new.labels, '0'))
  WHERE typeof(key) = 'text' GROUP BY parent, key HAVING count(*) > 1;
  SELECT RAISE(ABORT, 'labels: nests more than 1000 deep') FROM json_tree(iif(length(new.labels) > 2000 AND json_valid(new.labels), new.labels, '0'))
  WHERE type IN ('array', 'object') AND length(fullkey) - length(replace(replace(fullkey, '[', ''), '.', '')) >= 1000;
END;
CREATE TRIGGER _sandboxes_update_keys AFTER UPDATE OF ports, labels ON sandboxes
WHEN new.ports GLOB '*:*' OR new.labels GLOB '*:*,*:*' OR length(new.labels) > 2000 BEGIN
  SELECT RAISE(ABORT, 'ports: has a key twice') FROM json_tree(iif(new.ports GLOB '*:*,*:*' AND json_valid(new.ports), new.ports, '0'))
  WHERE typeof(key) = 'text' GROUP BY parent, key HAVING count(*) > 1;
  SELECT RAISE(ABORT, 'labels: has a key twice') FROM json_tree(iif(new.labels GLOB '*:*,*:*' AND json_valid(new.labels), new.labels, '0'))
  WHERE typeof(key) = 'text' GROUP BY parent, key HAVING count(*) > 1;
  SELECT RAISE(ABORT, 'labels: nests more than 1000 deep') FROM json_tree(iif(length(new.labels) > 2000 AND json_valid(new.labels), new.labels, '0'))
  WHERE type IN ('array', 'object') AND length(fullkey) - length(replace(replace(fullkey, '[', ''), '.', '')) >= 1000;
END;

CREATE TRIGGER _domains_delete_in_use BEFORE DELETE ON domains BEGIN
  SELECT RAISE(ABORT, 'conflict: name: sandboxes are served under this domain; move or delete them first, or use the API''s ?force=true')
  FROM sandboxes WHERE coalesce(domain, (SELECT first_domain FROM _meta)) = old.name LIMIT 1;
END;
CREATE TRIGGER _domains_rename_in_use BEFORE UPDATE OF name ON domains WHEN new.name <> old.name BEGIN
  SELECT RAISE(ABORT, 'conflict: name: sandboxes are served under this domain; move or delete them first, or use the API''s ?force=true')
  FROM sandboxes WHERE coalesce(domain, (SELECT first_domain FROM _meta)) = old.name LIMIT 1;
END;

-- This is version 1's trigger, but that a port may have an origin and be internal, and its protocol any case.
DROP TRIGGER _check_sandbox_entries;
CREATE TRIGGER _check_sandbox_entries INSTEAD OF INSERT ON _check_sandbox BEGIN
  SELECT RAISE(ABORT, 'ports: each entry must be a number from 1 to 65535, or an object with a port')
  FROM json_each(new.ports) WHERE NOT CASE type
    WHEN 'integer' THEN atom BETWEEN 1 AND 65535
    WHEN 'object' THEN json_extract(value, '$.port') IS NOT NULL AND (json_extract(value, '$.port') <> '*' OR json_type(value, '$.target_port') IS NULL)
    ELSE 0 END;
  SELECT RAISE(ABORT, 'ports: an entry has an unknown option or a bad value')
  FROM json_each(new.ports) e, json_each(iif(e.type = 'object', e.value, '{}')) o WHERE new.ports GLOB '*{*' AND NOT coalesce(CASE
    WHEN o.key = 'port' AND o.atom = '*' THEN 1
    WHEN o.key IN ('port', 'target_port') THEN o.type = 'integer' AND o.atom BETWEEN 1 AND 65535
    WHEN o.key = 'access' THEN o.atom IN ('private', 'public', 'internal')
    WHEN o.key = 'protocol' THEN lower(o.atom) IN ('http', 'h2c', 'https', 'tcp', 'ssh')
    WHEN o.key IN ('host', 'origin', 'user') THEN o.type = 'text' AND length(o.atom) BETWEEN 1 AND 255 AND o.atom NOT GLOB '*[^!-~]*'
    WHEN o.key IN ('wake', 'keeps_awake') THEN o.type <> 'real' AND o.atom IN (0, 1)
    END, 0);
  SELECT RAISE(ABORT, 'ports: must list at most 256 ports, and none twice')
  WHERE json_array_length(new.ports) > 1 AND json_array_length(new.ports) >
    (SELECT min(256, count(DISTINCT iif(type = 'object', json_extract(value, '$.port'), value))) FROM json_each(new.ports));
  SELECT RAISE(ABORT, 'ssh_keys: must be a JSON array of strings, one line each')
  FROM json_each(new.ssh_keys) WHERE new.ssh_keys <> '[]' AND (type <> 'text' OR atom = '' OR atom GLOB '*[' || char(10, 13) || ']*');
  SELECT CASE
    WHEN dialect = 'e2b' AND new.id GLOB '*-*' THEN RAISE(ABORT, 'id: the e2b dialect cannot spell a hyphen')
    WHEN dialect = 'e2b' AND new.app GLOB '*-*' THEN RAISE(ABORT, 'app: the e2b dialect cannot spell a hyphen')
    WHEN dialect = 'tensorlake' AND new.id + 0 BETWEEN 1 AND 65535 AND new.id GLOB (new.id + 0) || '-*'
      THEN RAISE(ABORT, 'id: the tensorlake dialect would read its start as a port')
    WHEN dialect = 'tensorlake' AND new.app + 0 BETWEEN 1 AND 65535 AND new.app GLOB (new.app + 0) || '-*'
      THEN RAISE(ABORT, 'app: the tensorlake dialect would read its start as a port')
  END FROM domains WHERE name = coalesce(new.domain, (SELECT first_domain FROM _meta));
END;
